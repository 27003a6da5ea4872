"""Which package a source file belongs to, and whether it is the user's."""

from __future__ import annotations

import os
import sys
from importlib.util import find_spec
from typing import Iterable, Sequence

from lightning_gpu_health.record.paths import OURS, STANDARD, is_users

USER, STANDARD_LIBRARY = "", "<standard>"
LIGHTNING = ("pytorch_lightning", "lightning", "lightning_fabric", "lightning_utilities")

_FRAMEWORKS = (*LIGHTNING, "torch", "torchmetrics", "torchvision", "numpy")  # even where they run from a checkout
_CELLS = ("<ipython-input", "<stdin", "<python-input", "<command-", "<cell")
_GENERATED = ("torchinductor_", "ipykernel_launcher")


class UserCode:
    """All that is not installed, and the installed packages in `homes`."""

    def __init__(self, homes: Sequence[str] = ()) -> None:
        self._homes = tuple(homes)
        self._frameworks = {root: name for name in _FRAMEWORKS for root in _roots(name) if name in sys.modules}
        self._known: dict[str, str] = {}

    @classmethod
    def of(cls, objects: Iterable[object], packages: Iterable[str]) -> UserCode:
        """The packages that define the user's model and data module are theirs, and so are those that they name."""
        defining = {type(one).__module__.partition(".")[0] for one in objects if one is not None}
        names = (defining - {*_FRAMEWORKS, "lightning_gpu_health", "__main__"}) | set(packages)
        return cls([root for name in names for root in _roots(name)])

    def package(self, file: str) -> str:
        """`USER` for the user's own."""
        found = self._known.get(file)
        if found is None:
            found = self._known[file] = self._package(file)
        return found

    def installed_home(self, value: object) -> str | None:
        """The package that defines its class, if naming that as the user's could reveal a line."""
        name = type(value).__module__.partition(".")[0]
        file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
        return name if file and self.package(file) == name and name not in _FRAMEWORKS else None

    def _package(self, file: str) -> str:
        if file.startswith(self._homes) or file.startswith(_CELLS):
            return USER
        if file.startswith("<") or any(part in file for part in _GENERATED):
            return STANDARD_LIBRARY
        framework = next((name for root, name in self._frameworks.items() if file.startswith(root)), None)
        if framework or is_users(file):
            return framework or USER
        if file.startswith(OURS):
            return "lightning_gpu_health"
        _, installed, rest = file.rpartition("-packages" + os.sep)
        return _top(rest) if installed else STANDARD_LIBRARY


def standard_module(file: str) -> str:
    return _top(file.replace(STANDARD, "").replace("<frozen ", "").strip("<>"))


def _top(path: str) -> str:
    return path.partition(os.sep)[0].partition(".")[0]


def _roots(name: str) -> list[str]:
    """The folders of a package, or the file of a module. Nothing is imported."""
    top, *below = name.split(".")
    module = sys.modules.get(top)
    spec = getattr(module, "__spec__", None) if module else find_spec(top)
    folders = [os.path.join(folder, *below) for folder in (spec and spec.submodule_search_locations) or ()]
    files = [spec.origin] if spec and spec.origin and not folders else [f"{folder}.py" for folder in folders]
    return [*(folder + os.sep for folder in folders), *files]
