"""The handler that users subclass.

TorchServe hands over a batch and fails all of it on any exception. So each request becomes a
`Job` that carries its own result or its own error through the three stages.
"""

from collections.abc import Iterable
from typing import Any

import torch

from tensorferry.handler import devices, log
from tensorferry.handler.job import Job
from tensorferry.handler.limits import reply_limit
from tensorferry.handler.models import OnnxModel
from tensorferry.handler.stock import BaseHandler


class TensorHandler(BaseHandler):  # type: ignore[misc]
    """A TorchServe handler that takes and answers tensorferry messages.

    An empty subclass serves a model. Override `load`, `prepare`, `forward`, `finish` or
    `examples` to change one step. Raise `InvalidInput` in any of them to blame the request.
    """

    def load(self, model_dir: str) -> Any:
        """Return the model, on `self.device`."""
        super().initialize(self.context)
        return OnnxModel(self.model) if hasattr(self.model, "get_inputs") else self.model

    def prepare(self, value: Any) -> Any:
        """Turn one request's value into the model's input, on the host."""
        return value

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model, on the device. A dict arrives as keywords, a tuple as positions."""
        return self.model(*args, **kwargs)

    def finish(self, output: Any, value: Any) -> Any:
        """Turn one request's output, still on the device, into its reply to `value`."""
        return output

    def examples(self) -> Iterable[Any]:
        """Request values to run before the worker serves."""
        return ()

    def initialize(self, context: Any) -> None:
        self.context = context
        self.manifest = context.manifest
        self.model_yaml_config = context.model_yaml_config
        self.device = devices.assigned(context.system_properties.get("gpu_id"))
        self.model = self.load(context.system_properties["model_dir"])
        self._transfer = devices.transfer_for(self.device)
        self._reply_limit = reply_limit()
        for number, example in enumerate(self.examples(), 1):
            [job] = self.inference([self._prepared(Job(f"example {number}", example))])
            if job.error:
                raise RuntimeError(f"warmup example {number} failed: {job.error}")
        self.initialized = True

    def handle(self, data: list[dict[str, Any]], context: Any) -> list[bytes]:
        self.context = context
        return self.postprocess(self.inference(self.preprocess(data)))

    def preprocess(self, data: list[dict[str, Any]]) -> list[Job]:
        """Decode and prepare each request."""
        jobs = [
            Job.received(fields, self.context, i, self._reply_limit)
            for i, fields in enumerate(data)
        ]
        return [self._prepared(job) for job in jobs]

    def inference(self, data: list[Job]) -> list[Job]:
        """Run the model for each request that has not failed, and bring the outputs to the host."""
        pending = [job for job in data if job.pending]
        with torch.inference_mode():
            for job in pending:
                with job:
                    output = self._call(self._transfer.to_device(job.input))
                    reply = job.answer(self.finish(output, job.value))
                    # The model may write its next output over this one.
                    self._transfer.to_host(reply, snapshot=job is not pending[-1])
        if pending:
            self._await_device(pending)
        return data

    def postprocess(self, data: list[Job]) -> list[bytes]:
        """Encode each request's output or error."""
        return [job.reply(self.context, i) for i, job in enumerate(data)]

    def _prepared(self, job: Job) -> Job:
        if job.pending:
            with job, torch.inference_mode():
                job.input = self.prepare(job.value)
        return job

    def _call(self, value: Any) -> Any:
        if isinstance(value, dict):
            return self.forward(**value)
        return self.forward(*value) if isinstance(value, tuple) else self.forward(value)

    def _await_device(self, jobs: list[Job]) -> None:
        try:
            self._transfer.wait()
        except RuntimeError as fault:
            # No output can be trusted, and only a new process gets a working device back.
            for job in jobs:
                if job.pending:
                    job.fail(fault)
            log.write("the device has failed; this worker ends after its replies, to be restarted")
            devices.retire_worker(self.context)
