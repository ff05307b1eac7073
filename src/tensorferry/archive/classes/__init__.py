"""Puts a handler that was given as a class where a worker can import it."""

from __future__ import annotations

import inspect
import sys
from pathlib import Path
from typing import Any

from tensorferry.archive.classes.excerpt import excerpt
from tensorferry.archive.classes.expressions import import_path
from tensorferry.archive.stage import Stage
from tensorferry.errors import Error

_EXCERPT = "packed_handler"


def add_handler_class(stage: Stage, kind: type[Any]) -> None:
    if not hasattr(kind, "handle"):
        raise Error(f"expected a handler, such as a TensorHandler subclass, got {kind.__name__}")
    if path := import_path(kind):
        module, name = path
        if not _is_at_hand(stage, module):
            module = stage.add_source(Path(inspect.getfile(kind))).stem
    else:
        # Not the whole of a script, which would train or pack again in every worker.
        module, name = _EXCERPT, kind.__name__
        stage.place(f"{module}.py").write_text(excerpt(kind), encoding="utf-8")
    stage.add_entry(module, name)


def _is_at_hand(stage: Stage, module: str) -> bool:
    """Whether a worker can import it already: it is installed, or its package is an extra file."""
    package = module.partition(".")[0]
    if package == "tensorferry" or (stage.files / package).is_dir():
        return True
    file = Path(inspect.getfile(sys.modules[module]))
    return not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
