"""Takes a TorchServe batch through a handler's hooks.

TorchServe fails a whole batch on any exception. So each request is a `Job` that carries its own
result or its own error, and hooks run inside `with job.during(...):`.
"""

import copy
import time
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import torch

from tensorferry.errors import InvalidInput, quoted
from tensorferry.runner import devices, log, streaming
from tensorferry.runner.batching.batcher import Batcher, Group
from tensorferry.runner.intake import Intake
from tensorferry.runner.loading.adapt import ANYTHING
from tensorferry.runner.request import Job, Values
from tensorferry.runner.settings import Settings
from tensorferry.wire.checks import as_arguments
from tensorferry.wire.signature import signature_to_plain
from tensorferry.wire.tensors import map_tensors


class Pipeline:
    """To be run in inference mode. `own_hooks` are those that the handler's class overrides."""

    def __init__(self, handler: Any, settings: Settings, own_hooks: Set[str]) -> None:
        self.handler = handler
        self.settings = settings
        self.own_hooks = own_hooks
        self.intake = Intake(ANYTHING)
        self.batcher = Batcher()
        self.transfer = devices.transfer_for(handler.device)

    def admit(self, jobs: list[Job]) -> list[Job]:
        for job in jobs:
            if job.pending and job.is_late():
                job.abandon()
            elif job.pending:
                with job.during("decode"):
                    self._admit(job, is_last=job is jobs[-1])
        return jobs

    def run(self, jobs: Sequence[Job]) -> None:
        streams = [job for job in jobs if job.pending and job.options.values and job.options.stream]
        for job in streams:
            job.settle(self._stream(job))
        pending = [job for job in jobs if job.pending]
        groups = self.batcher.groups(pending)
        for group in groups:
            self._run_group(group, is_last=group is groups[-1] and not streams)
        if pending or streams:  # an earlier stream may have ruined the device
            self._await_device(pending + streams)

    def prepared(self, value: Any) -> Any:
        if "prepare" not in self.own_hooks:
            return value
        prepared = self.handler.prepare(value)
        return dict(prepared) if isinstance(prepared, Mapping) else prepared

    def forward(self, value: Any) -> Any:
        value = self.transfer.to_device(value)
        if dtype := self.settings.dtype:
            value = map_tensors(value, lambda t: t.to(dtype) if t.is_floating_point() else t)
        args, kwargs = as_arguments(value)
        return self.handler.forward(*args, **{**kwargs, **self.settings.kwargs})

    def _admit(self, job: Job, *, is_last: bool) -> None:
        if job.options.ask is not None:
            job.answer(self._answer(job.options.ask))
            return
        job.value, job.doubt = self.intake.admit(job.value)
        # `finish` gets the request as it came, though the model may write to its input.
        reads_value = "finish" in self.own_hooks
        job.input = self.prepared(map_tensors(job.value, torch.clone) if reads_value else job.value)
        if "prepare" in self.own_hooks and not is_last:
            # The hook may write the next request over this one.
            job.input = copy.deepcopy(job.input)

    def _run_group(self, group: Group, *, is_last: bool) -> None:
        started = time.perf_counter()
        shares = self._run_joined(group) if len(group.jobs) > 1 else None
        joined_seconds = time.perf_counter() - started
        more_hook_calls = shares is None or "finish" in self.own_hooks
        for index, job in enumerate(group.jobs):
            if shares is None and job.is_late():  # its batch mates took that long
                job.abandon()
                continue
            job.batch_size = 1 if shares is None else len(shares)
            job.seconds["forward"] += joined_seconds
            with job.during("forward"):
                output = self.forward(job.input) if shares is None else shares[index]
                if isinstance(output, Iterator):
                    streaming.settle(job, self._replies_from(job, output))
                    continue
                reply = job.answer(self.handler.finish(output, job.value))
                # Whatever runs next may write its output over this one.
                at_risk = not is_last or (more_hook_calls and job is not group.jobs[-1])
                self.transfer.to_host(reply, snapshot=at_risk)

    def _stream(self, job: Job) -> Values:
        """Starts only in its turn to be sent, as `forward` may leave state for its iterator."""
        if job.is_late():
            job.abandon()
            return
        job.batch_size = 1
        output = self.forward(job.input)
        yield from self._replies_from(
            job, output if isinstance(output, Iterator) else iter([output])
        )

    def _replies_from(self, job: Job, values: Iterator[Any]) -> Values:
        return streaming.replies(job, values, self.handler.finish, self.transfer)

    def _run_joined(self, group: Group) -> list[Any] | None:
        """Each request's output from one pass. None if that fails, whoever is at fault."""
        assert group.plan
        inputs = [job.input for job in group.jobs]
        try:
            return group.plan.divide(self.forward(group.plan.join(inputs)), inputs)
        except (Exception, SystemExit) as error:
            log.write(f"a pass for {len(inputs)} failed, so each runs alone: {log.summary(error)}")
            return None

    def _await_device(self, jobs: list[Job]) -> None:
        started = time.perf_counter()
        try:
            self.transfer.wait()
        except RuntimeError as fault:
            # No output can be trusted, and only a new process gets a working device back.
            for job in jobs:
                if job.error is None:
                    job.fail(fault)
            log.write("the device has failed; this worker ends after its replies, to be restarted")
            devices.retire_worker(self.handler.context)
        waited = time.perf_counter() - started
        for job in jobs:
            job.seconds["forward"] += waited

    def _answer(self, question: object) -> dict[str, Any]:
        if question == "signature":
            return signature_to_plain(self.intake.signature)
        raise InvalidInput(f"this handler cannot answer the question {quoted(question)}")
