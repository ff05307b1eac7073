"""The handler that users subclass: its hooks, and TorchServe's entry points."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from tensorferry.files.mar import EXAMPLE_FILES
from tensorferry.hosts.torchserve import worker
from tensorferry.hosts.torchserve.held import HeldReplies
from tensorferry.hosts.torchserve.host import Receiver
from tensorferry.hosts.torchserve.http import Foreign
from tensorferry.hosts.torchserve.limits import server_limits
from tensorferry.hosts.torchserve.metrics import Metrics
from tensorferry.hosts.torchserve.stock import BaseHandler, load_label_mapping
from tensorferry.hosts.torchserve.streams import Sender
from tensorferry.hosts.torchserve.triton import TritonRoutes
from tensorferry.runner import devices, log, startup
from tensorferry.runner.core import Pipeline
from tensorferry.runner.loading import load_model
from tensorferry.runner.request import Job
from tensorferry.runner.settings import Settings
from tensorferry.wire.decoder import decode
from tensorferry.wire.signature import Spec

_HOOKS = ("prepare", "forward", "finish", "examples")


class TensorHandler(BaseHandler):  # type: ignore[misc]
    """A TorchServe handler that takes and answers tensorferry messages.

    An empty subclass serves a model. Override `load`, `prepare`, `forward`, `finish` or
    `examples` to change one step. Raise `InvalidInput` in any of them to blame the request.
    """

    inputs: Mapping[str, Spec] | None = None
    """What a request holds, if the model and the examples do not tell."""

    def load(self, model_dir: str) -> Any:
        """Return the model, on `self.device`. The default detects the format."""
        manifest = self.manifest["model"]
        self._loaded = load_model(Path(model_dir), manifest, self._settings, self.device)
        return self._loaded

    def prepare(self, value: Any) -> Any:
        """Turn one request's value into the model's input, on the host, before batching."""
        return value

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run one batch, on the device. A dict arrives as keywords, a tuple as positions.

        A generator runs for one request, and each value that it yields is finished and streamed.
        """
        method = self._settings.method
        return (getattr(self.model, method) if method else self.model)(*args, **kwargs)

    def finish(self, output: Any, value: Any) -> Any:
        """Turn one request's output, still on the device, into its reply to `value`."""
        return output

    def examples(self) -> Iterable[Any]:
        """Request values, for warmup and to study the model by. The default: the packed ones."""
        return (decode(path.read_bytes(), copy=True) for path in self._example_files)

    def initialize(self, context: Any) -> None:
        folder = Path(context.system_properties["model_dir"])
        self.context = context
        self.manifest = context.manifest
        self.model_yaml_config = context.model_yaml_config
        self.mapping = load_label_mapping(folder / "index_to_name.json")
        self.device = devices.assigned(context.system_properties.get("gpu_id"))
        self._settings = Settings.from_config(context.model_yaml_config)
        self._example_files = sorted(folder.glob(EXAMPLE_FILES))
        limits = server_limits()  # before loading, while the settings file is surely as it was
        self._loaded = None
        worker.tune(context)
        self.model = self.load(str(folder))

        own = {h for h in _HOOKS if getattr(type(self), h) is not getattr(TensorHandler, h)}
        self._pipeline = Pipeline(self, self._settings, own)
        names = [] if "examples" in own else [path.stem for path in self._example_files]
        batch_size = context.system_properties["batch_size"] or 1
        self._notes = startup.start(self._pipeline, self._loaded, folder, names, batch_size)
        held = HeldReplies(2 * limits.large_reply.size)
        foreign = Foreign(TritonRoutes(self._pipeline), limits.large_request.size)
        self._receiver, self._sender = Receiver(limits, held, foreign), Sender(limits, held)
        self._metrics = Metrics(context)
        log.note("ready")
        self.initialized = True

    def handle(self, data: list[dict[str, Any]], context: Any) -> list[bytes]:
        self.context = context
        with torch.inference_mode():
            return self.postprocess(self.inference(self.preprocess(data)))

    def preprocess(self, data: list[dict[str, Any]]) -> list[Job]:
        """Decode, check and prepare each request."""
        receive = self._receiver.receive
        return self._pipeline.admit(
            [receive(fields, self.context, i) for i, fields in enumerate(data)]
        )

    def inference(self, data: list[Job]) -> list[Job]:
        """Run the model for the requests that have not failed."""
        self._pipeline.run(data)
        return data

    def postprocess(self, data: list[Job]) -> list[bytes]:
        """Encode each request's output or error."""
        bodies = self._sender.replies(data, self.context)
        self._metrics.count(data)
        return bodies
