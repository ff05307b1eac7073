"""The handler that users subclass: its hooks, and TorchServe's entry points."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tensorferry.errors import Error, listed, quoted
from tensorferry.protocol.failures import reported_kind
from tensorferry.runner import causes, devices, startup
from tensorferry.runner.core import Runner
from tensorferry.runner.loading import load_model
from tensorferry.runner.loading.aot import AotModel
from tensorferry.runner.loading.versions import naming_versions
from tensorferry.runner.settings import Settings
from tensorferry.runner.startup.examples import example_files
from tensorferry.runner.steps import TimingRunner
from tensorferry.wire.decoder import decode
from tensorferry.wire.signature import Spec
from tensorferry.worker.context import as_first, batch_size_of, describe_example
from tensorferry.worker.exchange import ENTRY_POINTS, Exchange, Host, requests_of
from tensorferry.worker.stock import BaseHandler, load_label_mapping
from tensorferry.worker.torchserve.host import TorchServeHost

_HOOKS = ("prepare", "forward", "finish", "examples", *ENTRY_POINTS)


class TensorHandler(BaseHandler):  # type: ignore[misc]
    """A TorchServe handler that takes and answers tensorferry messages.

    An empty subclass serves a model. Override `load`, `prepare`, `forward`, `finish` or
    `examples` to change one step. Raise `InvalidInput` in any of them to reject a bad request.
    A caller gets the first 4,000 characters of an error, and the log has its traceback under the
    error's `request_id`.

    `device`, `context`, `manifest`, `model_yaml_config` and `mapping` (the labels in
    index_to_name.json) are set before `load`, and `model` and `initialized` after it. Any other
    attribute's name is yours.

    A counter or a cache that only one hook uses does not stop batching. Nor does a table that
    several hooks read, but one of over 50,000 items, 1,250 records or 6 MB has to be read-only.
    All that two hooks have in common is checked after each hook in a batch, so if `prepare` needs
    the model's dtype, store that in `load`. If a request has written there, the rest of its batch
    runs alone, and `prepare` runs again for some of them.

    `handle`, `preprocess`, `inference` and `postprocess` are TorchServe's own steps. Overriding
    one makes calls slower, as each is then copied through TorchServe's code, and gives each stream
    its worker to itself.

    The worker tells glibc to keep up to 512 MiB of freed memory, which saves page faults on each
    large call, unless a MALLOC_* variable is set.
    """

    inputs: Mapping[str, Spec] | None = None
    """The request's inputs by name, if they cannot be inferred from the model or examples."""

    __host: Host  # all of our state, under a name that a subclass cannot take by accident

    def load(self, model_dir: str) -> Any:
        """Return the model, on `self.device`. The default detects the format.

        It runs a second time if the examples change what cannot be put back, such as a parameter
        of over 1 MiB or a buffer of over 64 MiB. What they leave in a file stays.
        """
        runner = self.__host.runner
        manifest = self.manifest["model"]
        if isinstance(runner.loaded, AotModel):  # startup resets it
            return runner.loaded
        try:
            runner.loaded = load_model(Path(model_dir), manifest, runner.settings, self.device)
        except Exception as cause:
            if causes.advice_for(cause):
                raise Error(causes.summary(cause)) from cause
            raise
        return runner.loaded

    def prepare(self, value: Any) -> Any:
        """Turn one request's value into the model's input, on the CPU, before batching."""
        return value

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run one batch, on the device. A dict is passed as **kwargs, and a tuple as *args.

        A model whose only parameter is a dict gets the whole dict. A caller's named tuple or
        dataclass arrives as a tuple or a dict, unless the parameter is annotated with its class.
        The examination for batching also calls this, on made-up inputs.

        If this is a generator, it serves one request. Each value that it yields goes through
        `finish`, and is streamed to the caller. Once a stream has written to the handler after its
        first value, the worker runs all further streams alone.
        """
        method = self.__host.runner.settings.method
        return (getattr(self.model, method) if method else self.model)(*args, **kwargs)

    def finish(self, output: Any, value: Any) -> Any:
        """Turn the output for the request `value`, still on the device, into its reply.

        A dataclass reaches the caller as a dict. So does a Hugging Face `ModelOutput`, without its
        key-value cache.
        """
        return output

    def examples(self) -> Iterable[Any]:
        """Example requests, for warmup and to infer the signature and batching.

        The default is the examples that were packed into the archive.
        """
        return (decode(path.read_bytes()) for path in example_files(self.__host.runner))

    def call_model(self, name: str, value: Any, *, outputs: Iterable[str] | None = None) -> Any:
        """Call another model from a hook, as `Client.predict` would. `uses` has to name it.

        It works in `prepare`, `forward` and `finish`, but not in a thread that they start. The call
        waits in the other model's queue, even a full one, and ends if this model's caller leaves.
        """
        if name not in self.__host.runner.settings.uses:
            raise Error(f"to call {quoted(name)}, name it in pack's uses=, or with --uses")
        try:
            return self.context.tensorferry_call_model(name, value, outputs)
        except Error as error:
            raise reported_kind(error)(f'model "{name}": {error}') from error

    def initialize(self, context: Any) -> None:
        folder = Path(context.system_properties["model_dir"])
        self.context = context
        self.manifest = context.manifest
        self.model_yaml_config = context.model_yaml_config
        self.mapping = load_label_mapping(folder / "index_to_name.json")
        self.device = devices.assigned(context.system_properties.get("gpu_id"))
        settings = Settings.from_config(context.model_yaml_config)
        if settings.uses and not hasattr(context, "tensorferry_call_model"):
            raise Error(f"this model calls {listed(settings.uses)}, which needs the native engine")
        own = {h for h in _HOOKS if getattr(type(self), h) is not getattr(TensorHandler, h)}
        host = self.__host = getattr(context, "tensorferry_host", None) or TorchServeHost(context)
        kind = TimingRunner if getattr(context, "tensorferry_notes_steps", False) else Runner
        host.runner = kind(self, own, folder, settings, host, functools.partial(as_first, context))
        describe_example(context)
        with naming_versions(folder):
            startup.start(host.runner, batch_size_of(context))
        host.start()
        self.initialized = True

    def handle(self, data: list[dict[str, Any]], context: Any) -> list[bytes]:
        self.context = context
        if len(data) == 1 and context.get_request_header(0, "describe") == "True":
            # As in BaseHandler, a subclass's `preprocess` does not get this empty request.
            return self.__host.reply(self.__host.receive(data, context), context)
        with torch.inference_mode():
            return self.postprocess(self.inference(self.preprocess(data)))

    def preprocess(self, data: list[dict[str, Any]]) -> Sequence[Exchange]:
        """Decode and check each request."""
        exchanges = self.__host.receive(data, self.context)
        self.__host.runner.admit(requests_of(exchanges))
        return exchanges

    def inference(self, data: Sequence[Exchange]) -> Sequence[Exchange]:
        """Run the hooks for the requests that have not failed."""
        self.__host.runner.run(requests_of(data))
        return data

    def postprocess(self, data: Sequence[Exchange]) -> list[bytes]:
        """Encode each request's output or error."""
        return self.__host.reply(data, self.context)


def runner_of(handler: TensorHandler) -> Runner:
    runner: Runner = vars(handler)["_TensorHandler__host"].runner
    return runner
