"""`pack`: stage the files, run torch-model-archiver, and test the archive in a new process."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tensorferry.archive.config import write_config
from tensorferry.archive.dependencies import add_needs, add_requirements
from tensorferry.archive.pretrained import complete_pretrained
from tensorferry.archive.processes import in_clean_process, last_line, run_command
from tensorferry.archive.progress import say, step
from tensorferry.archive.sources import Model, PathLike, check_names, stage_model
from tensorferry.archive.stage import Stage
from tensorferry.archive.used import check_store_has
from tensorferry.archive.versions import check_store, put_in_store
from tensorferry.errors import Error
from tensorferry.files.mar import without_tensorferry
from tensorferry.files.models import ModelFormat, model_format
from tensorferry.files.uses import uses_of
from tensorferry.runner.settings import SECTION
from tensorferry.wire.signature import Spec


def pack(
    model: Model,
    *,
    name: str,
    examples: Iterable[Any] = (),
    store: PathLike = "model_store",
    version: str = "1.0",
    weights: PathLike | None = None,
    handler: PathLike | type[Any] | None = None,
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
    gradients: bool | None = None,
    weights_key: str | None = None,
    requirements: PathLike | None = None,
    force: bool = False,
    state: Mapping[str, str | int] | str | None = None,
    streams: int | None = None,
    uses: Sequence[str] | None = None,
) -> Path:
    """Make STORE/NAME.mar, once it has loaded and run its examples in a clean process.

    If STORE/NAME.mar already holds another version, that is kept as STORE/NAME@VERSION.mar.
    A pack that would lose any other file is refused, unless `force` is set.

    `model` is a module; a class or its .py file, with `weights`; a TorchScript, .pt2 or ONNX
    file; a Hugging Face folder, or a name as OWNER/MODEL[@REVISION]; or None, if `handler` loads
    its own. `handler` is a class or its .py file. An example is a request's value, or the `Path`
    of a file that holds one request or several (such as a TF Serving warmup file). `config` is
    TorchServe's model YAML, and the arguments from `inputs` to `weights_key` are the settings in
    its `tensorferry:` section. `requirements` is a pip requirements file, which `serve` checks.
    `progress=False` prints less.

    `state={"h": "next"}` feeds the output `next` back as the input `h`, in each caller's session.
    `state="shared"` lets all callers share the state that a model keeps in itself.
    `uses` names the models that the handler calls, whose archives have to be in the store.
    A tuple's item is named by its index, as in `state={"h": 1}`, a nested output as in "states.0",
    and an only output "tensor". In a stream, the last value that has those outputs counts.

    Weights
        `weights_key="ema.module"` names the weights in `checkpoint["ema"]` whose keys start with
        "module."; "ema" is enough, and "." is the top level. No choice is needed if those under
        state_dict, model_state_dict or model, or else at the top level, fit exactly, in a file that
        `torch.load(weights_only=True)` could read. The whole file is packed if the handler
        overrides `load` or `initialize`, or if your code or config mentions `serializedFile`, the
        file's name or a pattern such as *.pt. Tied, sparse and quantized weights are kept. A class
        with quantized weights has to quantize itself in its `__init__`.

    Hugging Face
        The archive gets one set of weights, the other files at the top, and the subfolders that
        the model uses. Without a network, name the full commit of an earlier pack, or set
        HF_HUB_OFFLINE=1; for another program's download, give its folder. `code_revision` in `init`
        pins code that the model takes from another repository. With `trust_remote_code`, a handler
        of your own has to pass that to its `from_pretrained` calls too. To use transformers' own
        class instead, delete `auto_map` in a copy of the folder.

    `dtype`
        The weights of linear, convolutional, recurrent, attention and embedding layers are cast,
        and an output has the dtype of the step that made it. In TorchScript, every matrix product
        is in that dtype. For a Hugging Face model, transformers chooses what stays in float32. The
        archive is refused if, on the CPU, a float output moves by over 10% of its norm, or over
        half of an output's integers change.

    A handler's class
        From an installed package, only its name is packed. From a module of yours, that file is,
        and a package that it imports has to be in `extra_files`. Your modules are imported a second
        time, which other threads can see, to refuse a class that differs from its file; that check
        skips installed packages and imports inside a hook, and `handler="FILE:CLASS"` skips it all.
        From a script, the class and its variables are pickled as they are now, and the script does
        not run again. Objects of your other modules are pickled by name, so add those modules to
        `extra_files`. Tracebacks then show no source, and `torch.jit.script` cannot compile it.

    `requirements`
        Nothing is installed here. The archive is tried with your installed packages, but without
        your own code on PYTHONPATH. Files included with -r are merged, and -e URL is installed as
        an ordinary package. For an archive from torch-model-archiver, `serve` only warns about
        unmet requirements.
    """
    check_names(name, str(version))
    settings: dict[str, Any] = {"inputs": inputs, "method": method, "kwargs": kwargs}
    settings |= {"dtype": dtype, "compile": compile, "batching": batching, "pad": pad, "init": init}
    settings |= {"gradients": gradients, "weights_key": weights_key, "state": state}
    settings |= {"streams": streams, "uses": uses}
    given = handler if isinstance(handler, type) else Path(handler) if handler else None
    contents = model, weights, given, extra_files, examples

    try:
        Path(store).mkdir(parents=True, exist_ok=True)
        if not force:
            check_store(Path(store), name, str(version))
        # The work folder is inside the store, so that the last step is an atomic rename. It is
        # hidden, so that no server loads the unfinished archive.
        with tempfile.TemporaryDirectory(prefix=".pack-", dir=Path(store).absolute()) as work:
            stage = Stage(Path(work).resolve())
            if lacking := requirements and add_requirements(stage, Path(requirements)):
                say(f"warning: the archive is tried without its requirements: {'; '.join(lacking)}")
            config = stage_model(stage, *contents, batch_size, config, settings, progress=progress)
            check_store_has(Path(store), name, uses_of(config))
            complete_pretrained(stage, config, progress=progress)
            if isinstance(handler, type):
                from tensorferry.archive.classes import add_handler_class  # it needs cloudpickle

                add_handler_class(stage, handler)
            needs = add_needs(stage)
            if weights and _is_pickled(Path(weights)):
                with step("Reading the weights", shown=progress):
                    note = _convert_weights(stage, config)
                if note:
                    say(f"note: {os.fspath(weights)}: {note}")
            stage.add_tensorferry()
            with step("Writing the archive", shown=progress):
                archive = _run_archiver(stage, name, str(version))
            with step("Loading it and running its examples in a clean process", shown=progress):
                report = _try_archive(stage, archive, config)
            if progress and needs.is_above_minimum:
                say(f"note: its server needs {needs}")
            for note in report.get("notes", []) if progress else []:
                say(note)
            for warning in report.get("warnings", []):
                say(f"warning: {warning}")
            return put_in_store(archive, Path(store), force=force, progress=progress)
    except OSError as error:
        raise Error(f"cannot pack {name}: {error}") from error


def _is_pickled(weights: Path) -> bool:
    with contextlib.suppress(Error):  # a handler may read a format of its own
        return model_format(weights) is ModelFormat.CHECKPOINT
    return False


def _convert_weights(stage: Stage, config: dict[str, Any]) -> str | None:
    """Replace a pickled checkpoint with safetensors. Returns a note for the user, if any.

    This runs in a clean process, as it takes the model's class to tell which of the checkpoint's
    tensors are the weights.
    """
    folder = stage.work / "unpacked"
    target = stage.work / "weights.safetensors"
    stage.linked_copy(folder)
    names = {option: path.name for option, path in stage.options.items()}
    report = in_clean_process(stage, folder, config, "convert", names, str(target))
    if target.exists():
        stage.replace_weights(target)
        config[SECTION].pop("weights_key", None)
        write_config(config, stage.options["config-file"])
    return report.get("note")


def _run_archiver(stage: Stage, name: str, version: str) -> Path:
    # Relative paths, as the archiver reads commas and brackets in them as syntax.
    options = {"extra-files": stage.files, **stage.options}
    command = [sys.executable, "-m", "model_archiver.model_packaging", f"--model-name={name}"]
    command += [f"--{option}={path.relative_to(stage.work)}" for option, path in options.items()]
    command += [f"--version={version}", "--export-path=.", "--archive-format=zip-store"]
    scratch = stage.work / "scratch"  # the archiver deletes $TMPDIR/NAME if that exists
    scratch.mkdir()
    run = run_command(command, stage.work, TMPDIR=str(scratch))
    if run.returncode:
        raise Error(f"torch-model-archiver failed: {last_line(run.stdout)}")
    return stage.work / f"{name}.mar"


def _try_archive(stage: Stage, archive: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Load and run the archive, then add the signature and batching verdicts that were found."""
    unpacked = stage.work / "unpacked"
    with zipfile.ZipFile(archive) as contents:
        contents.extractall(unpacked, without_tensorferry(contents.namelist()))
    report = in_clean_process(stage, unpacked, config, "load", stage.options["config-file"].name)
    with zipfile.ZipFile(archive, "a") as contents:
        for name, found in report.get("files", {}).items():
            contents.writestr(name, json.dumps(found))
    return report
