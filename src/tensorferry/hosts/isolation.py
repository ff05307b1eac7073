"""Lets a model's own files be imported in a process that is not the model's alone.

Two archives may both hold a model.py, and so may the program that loads them. So a folder's
modules are in `sys.modules` only while its code runs, and the same goes for what that code adds to
`sys.path` and to the environment.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import linecache
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, ModuleType

_lock = threading.RLock()  # what is swapped belongs to the whole process


class Isolation:
    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)
        sources = [*folder.glob("*.py"), *(path.parent for path in folder.glob("*/__init__.py"))]
        self._names = {path.stem for path in sources} - {"tensorferry", "__main__"}
        self._modules: dict[str, ModuleType] = {}
        self._path = [self._folder]
        self._environment: dict[str, str | None] = {}
        extensions = importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES
        self._finder = importlib.machinery.FileFinder(self._folder, extensions, (_Source, [".py"]))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with _lock, self._own_environment(), self._own_path(), self._own_modules():
            yield

    @contextlib.contextmanager
    def _own_modules(self) -> Iterator[None]:
        names = self._names | {name.partition(".")[0] for name in self._modules}
        clashes = names & sys.modules.keys()
        hidden = [name for name in list(sys.modules) if clashes and name.partition(".")[0] in names]
        theirs = {name: sys.modules.pop(name) for name in hidden}
        others = set(sys.modules)
        sys.modules.update(self._modules)
        try:
            yield
        finally:
            ours = [name for name in set(sys.modules) - others if self._holds(sys.modules[name])]
            self._modules = {name: sys.modules.pop(name) for name in ours}
            sys.modules.update(theirs)

    def _holds(self, module: ModuleType) -> bool:
        spec = getattr(module, "__spec__", None)
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
        return any(str(place).startswith(self._folder + os.sep) for place in places)

    @contextlib.contextmanager
    def _own_path(self) -> Iterator[None]:
        theirs = sys.path[:]
        sys.path[:0] = self._path
        sys.path_importer_cache[self._folder] = self._finder
        try:
            yield
        finally:
            sys.path_importer_cache.pop(self._folder, None)
            self._path = [self._folder, *(p for p in sys.path if p not in (self._folder, *theirs))]
            sys.path[:] = theirs

    @contextlib.contextmanager
    def _own_environment(self) -> Iterator[None]:
        theirs = dict(os.environ)
        _change_environment(self._environment)
        try:
            yield
        finally:
            changed = {name for name, _ in theirs.items() ^ dict(os.environ).items()}
            self._environment = {name: os.environ.get(name) for name in changed}
            _change_environment({name: theirs.get(name) for name in changed})


class _Source(importlib.machinery.SourceFileLoader):
    """Shows tracebacks and debuggers the user's own file, and caches no bytecode of it."""

    def get_code(self, fullname: str) -> CodeType:
        path = Path(self.path)
        if not path.is_symlink():  # it is from an archive, and a traceback may outlive it
            lines = linecache.getlines(self.path)
            linecache.cache[self.path] = len(lines), None, lines, self.path
        return self.source_to_code(path.read_bytes(), str(path.resolve()))


def _change_environment(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
