"""`pack`: stage, archive, try, and only then put the archive in place."""

from __future__ import annotations

import re
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from tensorferry.archive import build
from tensorferry.archive.progress import step
from tensorferry.archive.sources import Model, PathLike, stage_model
from tensorferry.archive.stage import Stage
from tensorferry.errors import Error, printable, quoted
from tensorferry.wire.signature import Spec


def pack(
    model: Model,
    *,
    name: str,
    examples: Iterable[Any] = (),
    store: PathLike = "model_store",
    version: str = "1.0",
    weights: PathLike | None = None,
    handler: PathLike | None = None,
    extra_files: Iterable[PathLike] = (),
    batch_size: int | None = None,
    config: Mapping[str, Any] | PathLike | None = None,
    progress: bool = True,
    inputs: Mapping[str, Spec] | None = None,
    method: str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dtype: torch.dtype | str | None = None,
    compile: bool | Mapping[str, Any] | None = None,
    batching: str | None = None,
    pad: Mapping[str, float] | None = None,
    init: Mapping[str, Any] | None = None,
) -> Path:
    """Make STORE/NAME.mar, once it has loaded and run its examples in a clean process.

    `model` is a module; a class or its .py file, with `weights`; a TorchScript, .pt2 or ONNX
    file; a Hugging Face folder or name; or None, if `handler` loads its own. An example is a
    request's value, or the `Path` of a file that holds one, or several as a TF Serving warmup file
    does. `config` is TorchServe's model YAML, and the arguments from `inputs` on are the settings
    in its `tensorferry:` section.
    """
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII):
        raise Error(f"expected a name of letters, digits, _, - and ., got {quoted(name)}")
    if not re.fullmatch(r"\w[\w.+-]*", str(version), re.ASCII):
        raise Error(f'expected a version such as "1.0", got {quoted(version)}')
    settings: dict[str, Any] = {"inputs": inputs, "method": method, "kwargs": kwargs}
    settings |= {"dtype": dtype, "compile": compile, "batching": batching, "pad": pad, "init": init}
    contents = model, weights, Path(handler) if handler else None, extra_files, examples

    try:
        Path(store).mkdir(parents=True, exist_ok=True)
        # Inside the store, so that the last step is a rename, and hidden, so no server loads it.
        with tempfile.TemporaryDirectory(prefix=".pack-", dir=Path(store).absolute()) as work:
            stage = Stage(Path(work))
            config = stage_model(stage, *contents, batch_size, config, settings, progress=progress)
            stage.add_tensorferry()
            with step("Writing the archive", shown=progress):
                archive = build.run_archiver(stage, name, str(version))
            with step("Loading it and running its examples in a clean process", shown=progress):
                report = build.try_archive(archive, config["batchSize"], config["startupTimeout"])
            for note in report.get("notes", []) if progress else []:
                print(printable(note), file=sys.stderr)
            return archive.replace(Path(store, archive.name))
    except OSError as error:
        raise Error(f"cannot pack {name}: {error}") from error
