"""An archive of a handler's file that is quick to write, for `serve handler.py`.

It is not tried, as its server does that, and it runs the installed tensorferry.
"""

from __future__ import annotations

import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tensorferry.archive.dependencies import add_requirements
from tensorferry.archive.pretrained import complete_pretrained
from tensorferry.archive.sources import check_names, stage_model
from tensorferry.archive.stage import Stage
from tensorferry.errors import Error


def write_draft(
    target: Path,
    handler: Path,
    *,
    name: str,
    version: str = "1.0",
    model: str | None = None,
    weights: Path | None = None,
    extra_files: Iterable[Path] = (),
    examples: Iterable[Path] = (),
    requirements: Path | None = None,
    config: Path | None = None,
    **settings: Any,
) -> None:
    """The other arguments mean what they do in `pack`."""
    check_names(name, version)
    try:
        with tempfile.TemporaryDirectory(dir=target.parent) as work:
            stage = Stage(Path(work).resolve())
            if requirements:
                add_requirements(stage, requirements)
            contents = model, weights, handler, extra_files, examples
            full_config = stage_model(stage, *contents, None, config, settings, progress=True)
            complete_pretrained(stage, full_config, progress=True)
            stage.add_manifest(name, version)
            with zipfile.ZipFile(target, "w", strict_timestamps=False) as archive:
                for path in sorted(stage.files.rglob("*")):
                    archive.write(path, path.relative_to(stage.files))
    except OSError as error:
        raise Error(f"cannot serve {handler}: {error}") from error
