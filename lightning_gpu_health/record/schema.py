"""Dataclasses to JSON and back, with every value checked against its annotation."""

from __future__ import annotations

import dataclasses
import json
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, NewType, TypeVar, Union, cast, get_args, get_origin, get_type_hints

if TYPE_CHECKING:
    Fraction = float
else:
    Fraction = NewType("Fraction", float)

T = TypeVar("T")

_LARGEST = 1e30


class WrongShape(ValueError):
    """A stored value is not what its field holds."""


def to_json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, default=vars, allow_nan=False, indent=indent)


def from_plain(kind: type[T], value: object) -> T:
    """Build `kind` from parsed JSON. Unknown keys are left out, and a missing one takes its field's default."""
    return cast(T, _build(kind, value, ""))


@lru_cache(maxsize=None)
def _shape(kind: Any) -> tuple[Any, Any]:
    if dataclasses.is_dataclass(kind):
        return dataclasses, get_type_hints(kind)
    return get_origin(kind), get_args(kind)


def _build(kind: Any, value: Any, where: str) -> Any:
    if kind is float or kind is int or kind is Fraction:
        return _number(kind, value, where)
    if kind is Any:
        return value
    origin, parts = _shape(kind)
    if origin is Union:
        return None if value is None else _build(parts[0], value, where)
    if origin is Literal:
        _expect(value in parts, where, "one of " + ", ".join(parts), value)
        return value
    if origin is list:
        _expect(isinstance(value, list), where, "a list", value)
        return [_build(parts[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    if origin is None:
        _expect(isinstance(value, kind), where, "text" if kind is str else "true or false", value)
        return value
    _expect(isinstance(value, dict), where, "an object", value)
    prefix = f"{where}." if where else ""
    if origin is dict:
        return {key: _build(parts[1], item, prefix + key) for key, item in value.items()}
    for field in dataclasses.fields(kind):
        if field.name not in value and field.default is field.default_factory is dataclasses.MISSING:
            raise WrongShape(f"{prefix}{field.name} is missing")
    return kind(**{name: _build(part, value[name], prefix + name) for name, part in parts.items() if name in value})


def _number(kind: Any, value: Any, where: str) -> Any:
    if kind is Fraction:
        _expect(type(value) in (int, float) and 0 <= value <= 1, where, "a number from 0 to 1", value)
    elif kind is int:
        value = int(value) if type(value) is float and value.is_integer() else value  # some tools write 1 as 1.0
        _expect(type(value) is int and 0 <= value < _LARGEST, where, "a whole number, 0 or more", value)
    else:
        _expect(type(value) in (int, float) and 0 <= value < _LARGEST, where, "a number, 0 or more", value)
    return value


def _expect(holds: bool, where: str, what: str, value: object) -> None:
    if not holds:
        raise WrongShape(f"{where or 'the file'} should be {what}, not {json.dumps(value)[:40]}")
