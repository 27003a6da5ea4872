"""Reads an offline W&B run back from its files."""

import json
import struct
from pathlib import Path

AXIS = "trainer/global_step"


class Stored:
    """A finished run, given its files folder. Its log is blocks of 32 KiB that hold chunks of protobuf records."""

    def __init__(self, files):
        from wandb.proto.wandb_internal_pb2 import Record

        self.files = Path(files)
        data, position, message, self.records = next(self.files.parent.glob("*.wandb")).read_bytes(), 7, b"", []
        while position + 7 <= len(data):
            if (left := 32768 - position % 32768) < 7:
                position += left
                continue
            _, length, kind = struct.unpack_from("<IHB", data, position)
            message += data[position + 7 : position + 7 + length]
            position += 7 + length
            if kind in (1, 4):
                self.records.append(Record.FromString(message))
                message = b""
        self.rows = [self._items(history.item) for history in self.of("history")]
        self.summary = {key: value for one in self.of("summary") for key, value in self._items(one.update).items()}

    def of(self, kind):
        return [getattr(record, kind) for record in self.records if record.WhichOneof("record_type") == kind]

    def column(self, name):
        return {row[AXIS]: row[name] for row in self.rows if name in row}

    @staticmethod
    def _items(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
