"""Calls back when the worker imports a module, so that the shim need never import it."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback` with a module once the worker has imported it, which may be now."""
    if sys.modules.get(name) is not None:
        callback(importlib.import_module(name))  # This only waits, if another thread is still importing it.
    else:
        # The finder is never removed: changing the list would make an import on another thread skip a finder.
        sys.meta_path.insert(0, _NotifyingFinder(name, callback))


class _NotifyingFinder:
    """Lets the other finders find one module, and wraps the loader that they choose."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._callback = callback
        self._is_searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True  # The search comes back here, directly and through other hooks of this kind.
        try:
            spec = _ask_finders(name, path, target)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader:
            loader: Any = _NotifyingLoader(spec, self._callback)
            spec.loader = loader
        return spec


def _ask_finders(name: str, path: Sequence[str] | None, target: ModuleType | None) -> ModuleSpec | None:
    for finder in list(sys.meta_path):
        if hasattr(finder, "find_spec"):
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                return spec
    return None


class _NotifyingLoader:
    """Runs a module with its real loader, and then calls back. The module never sees this wrapper."""

    def __init__(self, spec: ModuleSpec, callback: Callable[[ModuleType], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._callback = callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = self._loader
        module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._callback(module)
