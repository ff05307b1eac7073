"""Loads an unpacked archive as a worker would, and reports on it. Runs in a process of its own."""

import importlib
import json
import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch

from tensorferry.errors import Error
from tensorferry.files.mar import EXAMPLE_FILES, MANIFEST
from tensorferry.hosts.torchserve.handler import TensorHandler
from tensorferry.runner import log
from tensorferry.wire.decoder import decode
from tensorferry.wire.signature import signature_to_plain


def load_service(folder: Path, batch_size: int, gpu_id: int | None) -> Any:
    """TorchServe's own `Service` for the model in a folder that is on `sys.path`."""
    import ts
    from ts.metrics.metric_cache_yaml_impl import MetricsCacheYamlImpl
    from ts.model_loader import TsModelLoader

    model = json.loads((folder / MANIFEST).read_bytes())["model"]
    # The loader would report a missing import here as a missing ts.torch_handler module.
    importlib.import_module(Path(model["handler"]).stem)
    metrics = MetricsCacheYamlImpl(str(Path(ts.__file__).parent / "configs" / "metrics.yaml"))
    metrics.initialize_cache()
    metrics.model_name = model["modelName"]
    service = TsModelLoader().load(
        model["modelName"], str(folder), model["handler"], gpu_id, batch_size, metrics_cache=metrics
    )
    service.set_cl_socket(None)
    return service


def _report(folder: Path, batch_size: int) -> dict[str, Any]:
    service = load_service(folder, batch_size, 0 if torch.cuda.is_available() else None)
    handler = getattr(service._entry_point, "__self__", None)
    if isinstance(handler, TensorHandler):
        signature = handler._pipeline.intake.signature
        return {"signature": signature_to_plain(signature), "notes": handler._notes}
    for path in sorted(folder.glob(EXAMPLE_FILES)):
        _try_on_other_handler(service, path)
    return {}


def _try_on_other_handler(service: Any, example: Path) -> None:
    """Bytes go under `data` as they are, and any other example as a message."""
    from ts.context import RequestProcessor

    message = example.read_bytes()
    value = decode(message)
    context = service.context
    context.request_ids = context.metrics.request_ids = {0: example.stem}
    context.request_processor = [RequestProcessor({})]
    try:
        service._entry_point(
            [{"data": bytearray(value if type(value) is bytes else message)}], context
        )
    except Exception as error:
        raise Error(f"{example.stem} failed: {log.summary(error)}") from error


def _exit() -> NoReturn:
    """Python would wait for a handler's threads, and leave its processes running."""
    sys.stdout.flush()
    sys.stderr.flush()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(0)


if __name__ == "__main__":
    try:
        report = _report(Path.cwd(), int(sys.argv[2]))
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [f for f in frames if Path(f.filename).parent == Path.cwd()]
        where = f" (at {Path(theirs[-1].filename).name}:{theirs[-1].lineno})" if theirs else ""
        report = {"error": log.summary(error) + ("" if isinstance(error, Error) else where)}
    Path(sys.argv[1]).write_text(json.dumps(report))
    _exit()
