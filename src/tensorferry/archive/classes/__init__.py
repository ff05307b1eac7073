"""Puts a handler that was given as a class where a worker can import it."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

from tensorferry.archive.classes.changes import first_change
from tensorferry.archive.classes.excerpt import excerpt
from tensorferry.archive.classes.imports import import_path, is_installed
from tensorferry.archive.stage import Stage
from tensorferry.errors import Error

_EXCERPT = "packed_handler"


def add_handler_class(stage: Stage, kind: type[Any]) -> None:
    if not hasattr(kind, "handle"):
        raise Error(f"expected a handler, such as a TensorHandler subclass, got {kind.__name__}")
    if path := import_path(kind):
        module, name = path
        if changed := first_change(kind, kind, name):
            raise Error(
                f"{changed} is not what its file gives: the value is random, or was changed after "
                "the import. A worker imports the file, so it would get another value. Write the "
                "value in the file or in a subclass. To pack the file as it is, give "
                f'handler="{inspect.getfile(kind)}:{name}"'
            )
        if not _is_importable(stage, module):
            module = stage.add_source(Path(inspect.getfile(kind))).stem
    else:
        # Only an excerpt, as importing the whole script would train or pack again in every worker.
        module, name = _EXCERPT, kind.__name__
        stage.place(f"{module}.py").write_text(excerpt(kind), encoding="utf-8")
    stage.add_entry(module, name)


def _is_importable(stage: Stage, module: str) -> bool:
    """Whether a worker can import it already: it is installed, or its package is an extra file."""
    return is_installed(module) or (stage.files / module.partition(".")[0]).is_dir()
