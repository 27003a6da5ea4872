"""Known ways in which loading is slow, each with its fix."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from lightning_gpu_health.judge import thresholds
from lightning_gpu_health.judge.lines import Blame
from lightning_gpu_health.record.places import RECEIVING, SENDING, Place


class Pattern(NamedTuple):
    """Two regular expressions, for a place's call and for its line's text. Either one is a match."""

    call: str
    text: str
    fix: str


PATTERNS = (
    Pattern(
        r"^pandas\.(\w+\.)?(__eq__|isin|query)$",
        r"$^",
        "do not search the table for each sample: group or index it once, in __init__ (groupby(), set_index())",
    ),
    Pattern(
        r"^pandas\.(?!read_)",
        r"\.(iloc|loc|iat|at)\[",
        "take the columns out as arrays once, in __init__ (to_numpy()), and index those",
    ),
    Pattern(
        r"^TensorDataset$",
        r"$^",
        "fetch whole batches, not single rows: give the DataLoader batch_size=None and sampler=BatchSampler(...), "
        "or slice the tensors",
    ),
    Pattern(
        r"^(tokenizers|tiktoken|sentencepiece|nltk|spacy)\.|[Tt]okeniz",
        r"[Tt]okeni[sz]e",
        "tokenise the whole data set once, before training, and keep the ids",
    ),
    Pattern(
        r"^PIL\.(open|(\w+\.)?(load|convert|resize|thumbnail))$|Resize|ResizedCrop",
        r"Image\.open\(|imread\(|imdecode\(|(read|decode)_(image|jpeg|png)\(",
        "decode less: store the images at the size that training uses, or decode them smaller (PIL's draft(), "
        "cv2.IMREAD_REDUCED_COLOR_2); if they have that size, store them decoded, in one array",
    ),
    Pattern(
        r"^(pandas\.read_|numpy\.(load|genfromtxt)|torch\.load|(json|yaml|pickle)\.\w*load|h5py\.File|zipfile|tarfile)",
        r"\bopen\(|\.read_(text|bytes)\(|(pickle|np)\.load",
        "open and parse the file once and not for each sample, or convert the data to one memory-mapped array",
    ),
    Pattern(
        f"^({SENDING}|{RECEIVING})$",
        r"$^",
        "return fewer, larger tensors from collate_fn, in place of arrays, lists or objects, which are pickled",
    ),
)
_ALSO = {r"^TensorDataset$": r"^(default_collate|DataLoader)$"}  # what the same fix ends too
_SEEN = 0.02  # of loading; the rows themselves cost little beside making and freeing a tensor for each


def cheaper_loading(blame: Blame, in_memory: bool = False) -> tuple[str | None, float]:
    """The fix of the pattern that takes most of loading, and the share that it takes.

    A data set of the user's that only indexes what is `in_memory` is as good as a TensorDataset.
    """
    shares: dict[Pattern, float] = {}
    for place in blame.places if blame.samples >= thresholds.FEWEST_SAMPLES else ():
        is_table = in_memory and (place.function or "").endswith("__getitem__")
        if pattern := _pattern_of(replace(place, call="TensorDataset") if is_table else place, blame.text(place)):
            shares[pattern] = shares.get(pattern, 0.0) + place.share
    for pattern in [pattern for pattern, share in shares.items() if pattern.call in _ALSO and share >= _SEEN]:
        shares[pattern] += sum(one.share for one in blame.places if re.search(_ALSO[pattern.call], one.call or ""))
    best = max(shares, key=shares.__getitem__, default=None)
    return (best.fix, shares[best]) if best and shares[best] >= thresholds.LEADING_SHARE else (None, 0.0)


def _pattern_of(place: Place, text: str) -> Pattern | None:
    """A call is better evidence than a text, which may hold several."""
    by_call = (pattern for pattern in PATTERNS if re.search(pattern.call, place.call or ""))
    by_text = (pattern for pattern in PATTERNS if text and re.search(pattern.text, text.partition("#")[0]))
    return next(by_call, None) or next(by_text, None)
