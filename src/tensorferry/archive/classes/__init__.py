"""Puts a handler that was given as a class where a worker can import it.

A class from a file brings that file. Any other is pickled, as importing a whole script would train
or pack again in every worker.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import inspect
import io
import shutil
import sys
import threading
from pathlib import Path
from typing import Any

import cloudpickle

from tensorferry.archive.classes import packed_handler
from tensorferry.archive.classes.changes import first_change
from tensorferry.archive.classes.modules import fresh_imports, is_importable, is_installed
from tensorferry.archive.classes.pickling import Pickled, pickle_class
from tensorferry.archive.progress import say
from tensorferry.archive.stage import Stage
from tensorferry.errors import Error, listed
from tensorferry.files.mar import PICKLED_HANDLER
from tensorferry.runner import causes

_lock = threading.Lock()  # one pack's fresh imports would hide the modules that another pickles


def add_handler_class(stage: Stage, kind: type[Any]) -> None:
    if not hasattr(kind, "handle"):
        raise Error(f"expected a handler, such as a TensorHandler subclass, got {kind.__name__}")
    with _lock:
        _add_class(stage, kind)


def _add_class(stage: Stage, kind: type[Any]) -> None:
    pickled = pickle_class(kind)  # only its name, if it is from a file
    _check_copy(kind, pickled)
    if not is_importable(kind):
        _add_pickle(stage, pickled)
        return
    module = kind.__module__
    is_extra_file = (stage.files / module.partition(".")[0]).is_dir()
    if module.startswith("tensorferry."):
        module = "tensorferry"  # only the public name is the same in every release
    elif not is_installed(module) and not is_extra_file:
        module = stage.add_source(Path(inspect.getfile(kind))).stem
    stage.add_entry(module, kind.__qualname__)


def _check_copy(kind: type[Any], pickled: Pickled) -> None:
    """Load the class as a worker will, from the files as they are now, and compare the two."""
    try:
        with fresh_imports():
            for name in pickled.submodules:
                importlib.import_module(name)
            copy = packed_handler.Unpickler(io.BytesIO(pickled.data)).load()
    except (Exception, SystemExit) as error:  # such as registering an operator twice
        say(
            f"warning: a worker gets the files that {kind.__name__} uses as they are on disk, "
            "without any change that this program made to them. pack imported them again to look "
            f"for such changes, and that failed: {causes.summary(error)}"
        )
        return
    if changed := first_change(kind, copy):
        as_it_is = (
            f'To pack the file as it is, give handler="{inspect.getfile(kind)}:{kind.__qualname__}"'
            if is_importable(kind)
            else "If it is in no file, it does not survive pickling: put the handler in a .py file"
        )
        raise Error(
            f"{changed} is not what its file gives: the value is random, or it or the file was "
            "changed after the import. A worker imports the file, so it would get another value. "
            f"Write the value in the file or in a subclass. {as_it_is}"
        )


def _add_pickle(stage: Stage, pickled: Pickled) -> None:
    stage.place(PICKLED_HANDLER).write_bytes(pickled.data)
    source = Path(packed_handler.__file__)
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    text = f"{source.read_text()}\n\nHandler = unpickle({python!r}, {pickled.submodules!r})\n"
    stage.place(source.name).write_text(text, encoding="utf-8")
    stage.add_entry(source.stem, "Handler")
    _add_cloudpickle(stage.place("cloudpickle"))
    if pickled.variables:
        names = ", ".join(_described(*variable) for variable in pickled.variables.items())
        say(
            f"note: the archive holds the handler ({len(pickled.data):,} bytes) with the values "
            f"of these variables: {names}"
        )


def _add_cloudpickle(folder: Path) -> None:
    """The pickle calls its functions, and stock TorchServe does not have it."""
    package = Path(cloudpickle.__file__).parent
    shutil.copytree(package, folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in importlib.metadata.files("cloudpickle") or ():
        if file.name.startswith("LICENSE"):
            shutil.copy(file.locate(), folder)


def _described(name: str, value: Any) -> str:
    """Settings are copied whole, so show whether a password is among them."""
    members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    shown = [str(key) for key in members if not str(key).startswith("_")]
    return f"{name} (with {listed(shown)})" if shown else name
