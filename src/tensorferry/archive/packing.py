"""`pack`: stage the files, run torch-model-archiver, and test the archive in a new process."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import torch

from tensorferry.archive.classes import add_handler_class
from tensorferry.archive.config import write_config
from tensorferry.archive.dependencies import add_needs, add_requirements
from tensorferry.archive.pretrained import complete_pretrained
from tensorferry.archive.processes import kill_descendants
from tensorferry.archive.progress import say, step
from tensorferry.archive.sources import Model, PathLike, stage_model
from tensorferry.archive.stage import Stage
from tensorferry.archive.versions import check_store, put_in_store
from tensorferry.errors import Error, add_note, printable, quoted
from tensorferry.files.models import ModelFormat, model_format
from tensorferry.runner.settings import SECTION
from tensorferry.wire.signature import Spec

_SERVER_PACKAGES = ("torch", "ts", "numpy", "yaml", "psutil", "transformers", "onnxruntime")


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
    """
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII):
        raise Error(f"expected a name of letters, digits, _, - and ., got {quoted(name)}")
    if not re.fullmatch(r"\w[\w.+-]*", str(version), re.ASCII):
        raise Error(f'expected a version such as "1.0", got {quoted(version)}')
    settings: dict[str, Any] = {"inputs": inputs, "method": method, "kwargs": kwargs}
    settings |= {"dtype": dtype, "compile": compile, "batching": batching, "pad": pad, "init": init}
    settings |= {"gradients": gradients, "weights_key": weights_key}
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
            complete_pretrained(stage, config, progress=progress)
            if isinstance(handler, type):
                add_handler_class(stage, handler)
            stage.add_tensorferry()
            needs = add_needs(stage)
            if weights and _is_pickled(Path(weights)):
                with step("Reading the weights", shown=progress):
                    note = _convert_weights(stage, config)
                if note:
                    say(f"note: {os.fspath(weights)}: {note}")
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
    folder, target = stage.work / "unpacked", stage.work / "weights.safetensors"
    stage.linked_copy(folder)
    names = {option: path.name for option, path in stage.options.items()}
    report = _in_clean_process(stage, folder, config, "convert", names, str(target))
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
    run = _run(command, stage.work, TMPDIR=str(scratch))
    if run.returncode:
        raise Error(f"torch-model-archiver failed: {_last_line(run.stdout)}")
    return stage.work / f"{name}.mar"


def _try_archive(stage: Stage, archive: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Load and run the archive, then add the signature and batching verdicts that were found."""
    unpacked = stage.work / "unpacked"
    with zipfile.ZipFile(archive) as contents:
        contents.extractall(unpacked)
    report = _in_clean_process(stage, unpacked, config, "load", stage.options["config-file"].name)
    with zipfile.ZipFile(archive, "a") as contents:
        for name, found in report.get("files", {}).items():
            contents.writestr(name, json.dumps(found))
    return report


def _in_clean_process(
    stage: Stage, unpacked: Path, config: dict[str, Any], *task: object
) -> dict[str, Any]:
    """Run a task of trial.py in the folder `unpacked`, and then delete that folder.

    Like a worker, the process can import only from that folder and from installed packages.
    """
    result, timeout = stage.work / "report.json", config["startupTimeout"]
    result.unlink(missing_ok=True)
    command = [sys.executable, "-m", "tensorferry.archive.trial", str(result), json.dumps(task)]
    try:
        run = _run(command, unpacked, timeout, PYTHONPATH=_path_to_server_packages())
    except subprocess.TimeoutExpired:
        raise Error(
            f"the archive did not load within its startupTimeout of {timeout:g} s; raise that in "
            "the config if the model needs longer"
        ) from None
    shutil.rmtree(unpacked)

    if not result.exists():
        raise Error(
            f"loading the archive crashed (status {run.returncode}): {_last_line(run.stdout)}"
        )
    report: dict[str, Any] = json.loads(result.read_bytes())
    if "error" in report:
        cause = stage.with_given_paths(report["error"], unpacked)
        error = Error(f"the archive does not load: {cause}{_path_hint(report.get('missing'))}")
        add_note(error, run.stdout[-8000:])
        raise error
    return report


def _run(
    command: list[str], folder: Path, timeout: float | None = None, **variables: str
) -> subprocess.CompletedProcess[str]:
    # Output goes to a file, as reading a pipe would also wait for processes that a handler started.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        try:
            status = process.wait(timeout)
        except BaseException:
            kill_descendants(process.pid)
            process.kill()
            # Not process.wait(): the signal may have interrupted that while it held its lock.
            with contextlib.suppress(ChildProcessError):
                os.waitpid(process.pid, 0)
            process.poll()
            raise
        output.seek(0)
        return subprocess.CompletedProcess(command, status, output.read())


def _path_to_server_packages() -> str:
    """PYTHONPATH without the caller's own code, which would hide a file left out of the archive."""
    specs = filter(None, map(importlib.util.find_spec, _SERVER_PACKAGES))
    homes = {Path(spec.origin).parents[1].resolve() for spec in specs if spec.origin}
    return os.pathsep.join([".", *(str(entry) for entry in _python_path() if entry in homes)])


def _python_path() -> list[Path]:
    given = os.environ.get("PYTHONPATH")
    return [Path(entry).resolve() for entry in given.split(os.pathsep)] if given else []


def _path_hint(module: str | None) -> str:
    """Advice for a module that the clean process lacked, if the caller's PYTHONPATH has it."""
    if module is None or "." in module:  # the package itself was found
        return ""
    spec = PathFinder.find_spec(module, list(map(str, _python_path())))
    if spec is None:
        return ""
    place = next(iter(spec.submodule_search_locations or ()), spec.origin)
    return (
        ". This program finds that module through PYTHONPATH, which a server will not have. "
        f"Add {place} with --extra-file or extra_files=, or install it as a package"
    )


def _last_line(output: str) -> str:
    return printable(output.strip().rpartition("\n")[2])
