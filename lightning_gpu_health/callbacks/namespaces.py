"""Lightning is installed under two names, and each one's Trainer wants callbacks of its own base class.

We import neither: the one imported last takes over Lightning's log. Our base class gains each as the user imports it.
"""

from __future__ import annotations

import sys
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Callable, Sequence

_NAMES = ("pytorch_lightning", "lightning.pytorch")
_BASE_MODULES = [f"{name}.callbacks.callback" for name in _NAMES]


class _Root:
    """Python cannot change the bases of a class that derives from `object` directly."""


if TYPE_CHECKING:
    from pytorch_lightning import Callback as Callback
else:

    class Callback(_Root):
        pass


def _adopt_bases() -> None:
    bases = (getattr(sys.modules.get(module), "Callback", None) for module in _BASE_MODULES)
    Callback.__bases__ = (*filter(None, bases), _Root)


def _execute(exec_module: Callable[[object], None], module: object) -> None:
    exec_module(module)
    _adopt_bases()


class _OnImport:
    """An import hook that changes nothing about the import."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in _BASE_MODULES else None
        if spec is not None:
            spec.loader.exec_module = partial(_execute, spec.loader.exec_module)
        return spec  # type: ignore[no-any-return]


_adopt_bases()
sys.meta_path.insert(0, _OnImport())


def imported() -> list[Any]:
    return [sys.modules[name] for name in _NAMES if name in sys.modules]


def of(trainer: object) -> Any:
    return sys.modules[_NAMES[any(cls.__module__.startswith("lightning.") for cls in type(trainer).__mro__)]]


def is_a(value: object, name: str) -> bool:
    """Whether `value` is of Lightning's class `name`, such as "callbacks.Checkpoint"."""
    return isinstance(value, tuple(map(attrgetter(name), imported())))
