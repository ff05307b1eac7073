"""The clean process in which `pack` runs the user's code, inside an unpacked archive."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import yaml
from ts.utils.util import list_classes_from_module

import tensorferry
from tensorferry.archive.config import check_modes
from tensorferry.archive.drift import check_drift, model_outputs
from tensorferry.archive.processes import kill_descendants, trial_command
from tensorferry.archive.used import UsedModels
from tensorferry.errors import Error
from tensorferry.files.binary.state_dicts import write_state
from tensorferry.files.checkpoints import read_checkpoint
from tensorferry.files.mar import EXAMPLE_FILES, MANIFEST, PICKLED_HANDLER, WORKER_FOLDERS
from tensorferry.files.uses import uses_of
from tensorferry.runner import causes
from tensorferry.runner.core import Runner
from tensorferry.runner.loading.eager import builder
from tensorferry.runner.loading.weights import fill
from tensorferry.runner.settings import SECTION, Settings
from tensorferry.wire.decoder import decode
from tensorferry.wire.encoder import encode
from tensorferry.worker.context import describe_batch, import_handler, new_metrics
from tensorferry.worker.handler import TensorHandler, runner_of
from tensorferry.worker.stock import first_gpu
from tensorferry.worker.ts_internals import EntryPoints, Loader, entry_point


def load_service(folder: Path, batch_size: int, gpu_id: int | None) -> Any:
    """TorchServe's own `Service` for the model in a folder that is on `sys.path`."""
    model = json.loads((folder / MANIFEST).read_bytes())["model"]
    name = model["modelName"]
    handler = model["handler"]
    # Imported first, as TorchServe's loader reports any failed import in a handler as a missing
    # ts.torch_handler module.
    import_handler(folder, handler)
    service = Loader(functools.partial(_with_used_models, folder, name)).load(
        name, str(folder), handler, gpu_id, batch_size, metrics_cache=new_metrics(name)
    )
    service.set_cl_socket(None)
    return service


def _with_used_models(folder: Path, name: str, handle: Any, initialize: Any) -> EntryPoints:
    def initialize_with_them(context: Any) -> None:
        if uses := uses_of(context.model_yaml_config or {}):
            from tensorferry.archive.loading import load  # which most trials can do without

            store = folder.parents[1]  # pack works in a folder of the store
            UsedModels(store, name, uses, load).lend_to(context)
        initialize(context)

    return handle, initialize_with_them


def _convert(folder: Path, names: dict[str, str], target: str) -> dict[str, Any]:
    """Write the class's weights as safetensors, unless the handler may read the file itself."""
    kinds = list_classes_from_module(import_handler(folder, names["handler"]))
    kinds = [getattr(kind, "stands_for", kind) for kind in kinds]
    hooks = [getattr(kind, hook, None) for kind in kinds for hook in ("initialize", "load")]
    if hooks != [TensorHandler.initialize, TensorHandler.load]:
        return {}
    settings = Settings.from_config(yaml.safe_load((folder / names["config-file"]).read_bytes()))
    build = builder(folder / names["model-file"], settings)
    filled = fill(build, read_checkpoint(folder / names["serialized-file"]), settings.weights_key)
    if not _is_mentioned(folder, names):
        write_state(filled.state, Path(target))
    return {"note": filled.note}


def _is_mentioned(folder: Path, names: dict[str, str]) -> bool:
    """Whether the user's code or config names the checkpoint, and so may need the original."""
    checkpoint = Path(names["serialized-file"])
    signs = ["serializedFile", checkpoint.name, f"*{checkpoint.suffix or '.pt'}"]
    carried = {*folder.glob("tensorferry/**/*.py"), *folder.glob("cloudpickle/*.py")}
    sources = {*folder.rglob("*.py"), *folder.glob(PICKLED_HANDLER)} - carried
    texts = (path.read_bytes() for path in [*sources, folder / names["config-file"]])
    return any(os.fsencode(sign) in text for text in texts for sign in signs)


def _load(folder: Path, config_file: str) -> dict[str, Any]:
    """Load the archive as a worker would, which also runs its examples."""
    config = yaml.safe_load((folder / config_file).read_bytes())
    is_cast = (config.get(SECTION) or {}).get("dtype")
    uncast = _uncast_outputs(config_file) if is_cast else None
    service = load_service(folder, config["batchSize"], first_gpu(config))
    if _has_tensor_handler(folder):
        check_modes(config)
    if runner := _runner_in(service):
        if runner.sessions.refusal and runner.sessions.obstacle:  # it could take no call
            raise Error(runner.sessions.obstacle)
        if isinstance(uncast, str):
            runner.warnings.append(f"the effect of dtype on the answers is not checked: {uncast}")
        elif uncast:
            runner.notes.append(check_drift(runner, uncast))
        warnings = [*runner.warnings, *_beyond_the_copy()]
        return {"files": runner.findings, "notes": runner.notes, "warnings": warnings}
    for path in sorted(folder.glob(EXAMPLE_FILES)):
        _try_on_other_handler(service, path)
    return {"warnings": _beyond_the_copy()}


def _beyond_the_copy() -> list[str]:
    """A warning for each public name that the handler has used, and that the archive lacks."""
    used = (vars(tensorferry)[name] for name in tensorferry.__all__ if name in vars(tensorferry))
    return [
        f"the handler uses tensorferry.{each.__name__}, which an archive does not carry. It runs "
        "on the native server and on Ray, but not on TorchServe"
        for each in used
        if each.__module__.split(".")[1] not in (*WORKER_FOLDERS, "errors")
    ]


def _uncast_outputs(config_file: str) -> dict[str, Any] | str:
    """The examples' outputs without the setting `dtype`, or why there are none.

    They come from another process, as a handler may not bear being loaded twice in one.
    """
    with tempfile.TemporaryDirectory(dir=Path.cwd().parent) as work:
        report = Path(work, "report.json")
        saved = Path(work, "outputs")
        written = Path(config_file).read_bytes()
        try:
            subprocess.run(trial_command(report, "uncast", config_file, str(saved)), check=False)
        finally:
            Path(config_file).write_bytes(written)
        if saved.exists():
            return decode(saved.read_bytes()) or "there is no example"
        cause = json.loads(report.read_bytes())["error"] if report.exists() else "it crashed"
        return f"the model does not run without it ({cause})"


def _uncast(folder: Path, config_file: str, target: str) -> dict[str, Any]:
    """The model runs on the CPU, as uncast it may not fit the GPU."""
    config = yaml.safe_load((folder / config_file).read_bytes())
    config[SECTION] |= {"dtype": None, "compile": False}
    (folder / config_file).write_text(yaml.safe_dump(config))
    runner = _runner_in(load_service(folder, 1, None))
    Path(target).write_bytes(encode(model_outputs(runner) if runner else {}))
    return {}


def _has_tensor_handler(folder: Path) -> bool:
    """By its class, as micro batching replaces the entry point."""
    handler = json.loads((folder / MANIFEST).read_bytes())["model"]["handler"]
    kinds = list_classes_from_module(import_handler(folder, handler))
    return any(issubclass(getattr(kind, "stands_for", kind), TensorHandler) for kind in kinds)


def _runner_in(service: Any) -> Runner | None:
    handler = getattr(entry_point(service), "__self__", None)
    return runner_of(handler) if isinstance(handler, TensorHandler) else None


def _try_on_other_handler(service: Any, example: Path) -> None:
    """Call a handler that is not a TensorHandler. Bytes go as they are, other values encoded."""
    message = example.read_bytes()
    value = decode(message)
    context = service.context
    describe_batch(context, [example.stem])
    try:
        entry_point(service)(
            [{"data": bytearray(value if type(value) is bytes else message)}], context
        )
    except Exception as error:
        raise Error(f"{example.stem} failed: {causes.summary(error)}") from error


def _missing_module(error: BaseException | None) -> str | None:
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__ or error.__context__
    return error.name if isinstance(error, ModuleNotFoundError) else None


def _exit() -> NoReturn:
    """A normal exit would wait for a handler's threads, and leave its child processes running."""
    sys.stdout.flush()
    sys.stderr.flush()
    kill_descendants(os.getpid())
    os._exit(0)


_TASKS: dict[str, Callable[..., dict[str, Any]]] = {
    "convert": _convert,
    "load": _load,
    "uncast": _uncast,
}


def main() -> NoReturn:
    try:
        task, *arguments = json.loads(sys.argv[2])
        report = _TASKS[task](Path.cwd(), *arguments)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        frames = traceback.extract_tb(error.__traceback__)
        users = [f for f in frames if Path(f.filename).parent == Path.cwd()]
        where = f" (at {Path(users[-1].filename).name}:{users[-1].lineno})" if users else ""
        report = {"error": causes.summary(error) + ("" if isinstance(error, Error) else where)}
        report["missing"] = _missing_module(error)
    Path(sys.argv[1]).write_text(json.dumps(report))
    _exit()
