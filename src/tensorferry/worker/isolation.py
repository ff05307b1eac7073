"""Isolates a model that shares its process, as if it had a worker to itself.

Two archives may both hold a model.py, and so may the program that loads them. So a model's modules
are in `sys.modules` only while its code runs. The same goes for its working folder, and for its
changes to `sys.path`, the environment and torch's defaults.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import linecache
import logging
import os
import sys
import threading
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import CodeType, ModuleType

import torch

_lock = threading.RLock()  # the state that is swapped is global to the process
_INSTALLED = (sys.prefix + os.sep, sys.base_prefix + os.sep)


class Isolation:
    """`originals` maps each file in the folder to the user's file that it was copied from.

    With `shares_modules`, the model uses any module that the program has already imported from one
    of those originals. A handler class that the program passes in needs that.
    """

    def __init__(
        self, folder: Path, originals: Mapping[Path, Path] = {}, *, shares_modules: bool = False
    ) -> None:
        self._folder = str(folder)
        self._shared = set(originals.values()) if shares_modules else set()
        sources = [path.relative_to(folder).with_suffix("").parts for path in folder.rglob("*.py")]
        self._top_names = {p[0] for p in sources if p[1:] in ((), ("__init__",))}
        self._names = {name for parts in sources for name in parts} - {"tensorferry", "__main__"}
        self._modules: dict[str, ModuleType] = {}
        self._path = [self._folder]
        self._environment: dict[str, str | None] = {}
        self._default_dtype = torch.float32
        extensions = importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES
        source = type("Source", (_SourceLoader,), {"originals": originals}), [".py"]
        self._finder = importlib.machinery.FileFinder(self._folder, extensions, source)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with _lock, self._own_folder(), self._own_torch(), _no_logging_setup():  # noqa: SIM117
            with own_environment(self._environment), self.importing():
                yield

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        with _lock, self._own_path():
            clashes = {name for name in self._names & sys.modules.keys() if self._must_hide(name)}
            hidden = [name for name in list(sys.modules) if name.partition(".")[0] in clashes]
            saved = {name: sys.modules.pop(name) for name in hidden}
            others = set(sys.modules)
            sys.modules.update(self._modules)
            try:
                yield
            finally:
                new = set(sys.modules) - others
                ours = [name for name in new if _lies_in(sys.modules[name], self._folder + os.sep)]
                self._modules = {name: sys.modules.pop(name) for name in ours}
                sys.modules.update(saved)

    def _must_hide(self, name: str) -> bool:
        """Whether to hide the program's module of this name while the model runs.

        A file in a subfolder may be imported by its bare name, but must not shadow a library.
        """
        module = sys.modules[name]
        if any(path.is_relative_to(place) for place in _locations(module) for path in self._shared):
            return False
        is_library = not _locations(module) or _lies_in(module, _INSTALLED)
        return name in self._top_names or name in self._modules or not is_library

    @contextlib.contextmanager
    def _own_path(self) -> Iterator[None]:
        saved = sys.path[:]
        sys.path[:0] = self._path
        self._forget_finders()
        sys.path_importer_cache[self._folder] = self._finder
        try:
            yield
        finally:
            self._forget_finders()
            self._path = [self._folder, *(p for p in sys.path if p not in (self._folder, *saved))]
            sys.path[:] = saved

    def _forget_finders(self) -> None:
        """A relative path entry's cached finder would keep searching the old working folder."""
        for entry in list(sys.path_importer_cache):
            if not entry.startswith(os.sep) or entry.startswith(self._folder):
                del sys.path_importer_cache[entry]

    @contextlib.contextmanager
    def _own_folder(self) -> Iterator[None]:
        saved = Path.cwd()
        os.chdir(self._folder)
        try:
            yield
        finally:
            os.chdir(saved)

    @contextlib.contextmanager
    def _own_torch(self) -> Iterator[None]:
        saved = torch.get_default_dtype()
        torch.set_default_dtype(self._default_dtype)
        try:
            with contextlib.ExitStack() as modes:
                modes.enter_context(torch.inference_mode(False))  # which restores the grad mode too
                for device in ("cpu", "cuda"):  # asking whether there is a GPU would start CUDA
                    modes.enter_context(torch.autocast(device, enabled=False))
                yield
        finally:
            self._default_dtype = torch.get_default_dtype()
            torch.set_default_dtype(saved)


def runs_in_another_thread() -> bool:
    """Whether some model's code does, so that this thread would have to wait for it."""
    if is_free := _lock.acquire(blocking=False):
        _lock.release()
    return not is_free


@contextlib.contextmanager
def own_environment(changes: dict[str, str | None]) -> Iterator[None]:
    """Apply `changes` within the block, and add to it any changes that the block makes."""
    saved = dict(os.environ)
    _change_environment(changes)
    try:
        yield
    finally:
        changed = {name for name, _ in saved.items() ^ dict(os.environ).items()}
        changes.update({name: os.environ.get(name) for name in {*changed, *changes}})
        _change_environment({name: saved.get(name) for name in changed})


@contextlib.contextmanager
def _no_logging_setup() -> Iterator[None]:
    """Keep the model's `logging.info` from installing a root handler.

    The program's own `basicConfig` call would then be ignored.
    """
    saved = logging.root.handlers
    logging.root.handlers = saved[:] or [logging.lastResort or logging.NullHandler()]
    try:
        yield
    finally:
        logging.root.handlers = saved


class _SourceLoader(importlib.machinery.SourceFileLoader):
    """Shows tracebacks and debuggers the user's own file, and caches no bytecode."""

    originals: Mapping[Path, Path]

    def get_code(self, fullname: str) -> CodeType:
        path = Path(self.path)
        lines = linecache.getlines(self.path)  # kept, as a traceback may outlive the folder
        linecache.cache[self.path] = len(lines), None, lines, self.path
        return self.source_to_code(path.read_bytes(), str(self.originals.get(path, path.resolve())))


def _locations(module: ModuleType) -> Collection[Path]:
    """The module's file, and its folders if it is a package. A built-in module has none."""
    spec = getattr(module, "__spec__", None)
    file = [spec.origin] if spec and spec.has_location else []
    folders = spec.submodule_search_locations or () if spec else ()
    return [Path(place).absolute() for place in [*file, *folders]]


def _lies_in(module: ModuleType, folders: str | tuple[str, ...]) -> bool:
    return any(str(place).startswith(folders) for place in _locations(module))


def _change_environment(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
