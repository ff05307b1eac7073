"""Takes a batch of requests through a handler's hooks.

Hooks run inside `with request.during(...):`, so an exception fails one request and not its batch.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import torch

from tensorferry.errors import Error, InvalidInput, quoted, suggestion
from tensorferry.runner import autograd, causes, devices, streaming
from tensorferry.runner.batching.batcher import Batcher, Group
from tensorferry.runner.faults import Faults
from tensorferry.runner.intake import Intake
from tensorferry.runner.loading import adapt
from tensorferry.runner.loading.aot import AotModel
from tensorferry.runner.loading.exported import ExportedModel
from tensorferry.runner.loading.records import Records
from tensorferry.runner.request import Events, Request, Values
from tensorferry.runner.settings import Settings
from tensorferry.runner.state import modules_in
from tensorferry.wire.header import remember
from tensorferry.wire.signature import Signature, as_arguments
from tensorferry.wire.tensors import map_tensors

_GUESSED_RANGE = (
    "That range is guessed from the embedding that the examples feed, and is enforced because a "
    "bad index would make the device unusable. If the model takes other values, declare the input "
    "with values=(None, None), and pack the model again"
)


class Runner:
    """One model. `startup.start` makes it ready; then call `admit` and `run` in inference mode.

    `own_hooks` are the names of those hooks that the handler's class overrides.
    """

    def __init__(
        self, handler: Any, own_hooks: Set[str], folder: Path, settings: Settings, events: Events
    ) -> None:
        self.handler = handler
        self.own_hooks = own_hooks
        self.folder = folder
        self.settings = settings
        self.events = events
        self.loaded: Any = None  # the default `load`'s result, which a handler may wrap
        self.notes: list[str] = []  # information for the user on how the model is run
        self.warnings: list[str] = []  # likely mistakes in the model or its setup
        self.findings: dict[str, Any] = {}  # files for `pack` to store, as plain data
        self.examples: dict[str, bytes] = {}  # encoded as messages, by name
        self.first_outputs: Any = None  # the reply to the first example
        self.records = Records()
        self.graphs_before_loading = adapt.graphs_compiled()
        self.intake = Intake(adapt.ANYTHING)
        self._checked_forms: dict[object, None] = {}  # each `Request.form` that passed the check
        self.batcher = Batcher(on_cpu=handler.device.type == "cpu")
        self.transfer = devices.transfer_for(handler.device)
        self._faults = Faults(self.transfer, events)

    @property
    def signature(self) -> Signature:
        return self.intake.signature

    @property
    def bad_index_is_fatal(self) -> bool:
        """On a GPU, and in AOTInductor's kernels, a bad index can end the whole process."""
        return self.handler.device.type != "cpu" or isinstance(self.loaded, AotModel)

    def callee(self) -> Signature:
        """The parameters of `forward` that a request has to fill."""
        if "forward" in self.own_hooks:
            signature = adapt.parameters_of(self.handler.forward)
        else:
            signature = adapt.signature_of(self.handler.model, self.settings.method)
        for name in self.settings.kwargs:
            if name not in signature.inputs and not signature.takes_other_inputs:
                hint = suggestion(name, signature.inputs)
                raise Error(f'setting "kwargs": the model takes no {quoted(name)}{hint}')
        return adapt.without_inputs(signature, self.settings.kwargs)

    def modules(self) -> list[torch.nn.Module]:
        """The model's top-level modules, and any others that the handler holds."""
        held = (self.handler.model, self.loaded, *vars(self.handler).values())
        found = (item.module if isinstance(item, ExportedModel) else item for item in held)
        return list(dict.fromkeys(modules_in(list(found), depth=4)))

    def layers(self) -> list[torch.nn.Module]:
        """Each of `modules()` and all of its submodules."""
        return [layer for root in self.modules() for layer in root.modules()]

    def admit(self, requests: Sequence[Request]) -> None:
        """Check and prepare each pending request."""
        prepares = "prepare" in self.own_hooks
        for request in requests:
            if request.pending and request.is_late():
                request.abandon()
            elif request.pending and (not prepares or self._faults.before(request)):
                with request.during("decode"):
                    self._admit(request, is_last=request is requests[-1])
                self._faults.after(request)

    def run(self, requests: Sequence[Request]) -> None:
        """Give each admitted request its output or its error."""
        streams, pending = [], []
        for request in requests:
            if request.pending and request.wants_stream:
                request.settle(self._stream(request))
                streams.append(request)
            elif request.pending:
                pending.append(request)
        groups = self.batcher.groups(pending)
        for group in groups:
            self._run_group(group, is_last=group is groups[-1] and not streams)
        self._faults.check()

    def prepared(self, value: Any) -> Any:
        if "prepare" not in self.own_hooks:
            return value
        prepared = self.handler.prepare(value)
        return dict(prepared) if isinstance(prepared, Mapping) else prepared

    def forward(self, value: Any) -> Any:
        if not self.settings.gradients:
            return self._call_hook(value)
        with autograd.allowed():
            # autograd refuses inference tensors
            output = self._call_hook(map_tensors(value, torch.clone))
        return autograd.finished(output)

    def _call_hook(self, value: Any) -> Any:
        value = self.transfer.to_device(value)
        if dtype := self.settings.dtype:
            value = map_tensors(value, lambda t: t.to(dtype) if t.is_floating_point() else t)
        args, kwargs = self.records.rebuilt(*as_arguments(value))
        return self.handler.forward(*args, **{**kwargs, **self.settings.kwargs})

    def _admit(self, request: Request, *, is_last: bool) -> None:
        value = request.value if request.form in self._checked_forms else self._checked(request)
        if "finish" in self.own_hooks:  # `finish` needs the value even if the model changes it
            value = map_tensors(value, torch.clone)
        request.input = self.prepared(value)
        if "prepare" in self.own_hooks and not is_last:
            # `prepare` may reuse its output buffer for the next request.
            request.input = copy.deepcopy(request.input)

    def _checked(self, request: Request) -> Any:
        value, warnings = self.intake.admit(request.value)
        if warnings:
            if warnings.values and self.bad_index_is_fatal:
                raise InvalidInput(f"{warnings.values}. {_GUESSED_RANGE}")
            request.shape_warning, request.range_warning = warnings
        is_as_sent = value is request.value and warnings is None
        if is_as_sent and request.form is not None and self.intake.checks_only_forms():
            remember(self._checked_forms, request.form, None, 0)
        request.value = value
        return value

    def _run_group(self, group: Group, *, is_last: bool) -> None:
        started = time.perf_counter()
        shares = self._run_joined(group) if len(group.requests) > 1 else None
        joined_seconds = time.perf_counter() - started
        more_hook_calls = shares is None or "finish" in self.own_hooks
        for index, request in enumerate(group.requests):
            # Its deadline may have passed while the requests before it ran.
            if shares is None and request.pending and request.is_late():
                request.abandon()
                continue
            if not self._faults.before(request):
                continue
            request.batch_size = 1 if shares is None else len(shares)
            request.seconds["forward"] += joined_seconds
            with request.during("forward"):
                output = self.forward(request.input) if shares is None else shares[index]
                if isinstance(output, Iterator):
                    streaming.settle_as_list(request, self._replies_from(request, output))
                else:
                    reply = request.message_for(self.handler.finish(output, request.value))
                    request.settle(reply)
                    # The model may reuse its output buffer, so copy it if another call follows.
                    at_risk = not is_last or (more_hook_calls and request is not group.requests[-1])
                    self.transfer.to_host(reply, snapshot=at_risk)
            self._faults.after(request)

    def _stream(self, request: Request) -> Values:
        """Run `forward` lazily, when the host starts to send this stream.

        `forward` may leave state for its iterator, which another request's call would overwrite.
        """
        if request.is_late():
            request.abandon()
            return
        if not self._faults.before(request):
            return
        request.batch_size = 1
        try:
            output = self.forward(request.input)
            values = output if isinstance(output, Iterator) else iter([output])
            yield from self._replies_from(request, values)
        finally:
            self._faults.check(request)

    def _replies_from(self, request: Request, values: Iterator[Any]) -> Values:
        return streaming.replies(request, values, self.handler.finish, self.transfer)

    def _run_joined(self, group: Group) -> list[Any] | None:
        """Each request's output from one shared pass, or None if that pass fails."""
        assert group.plan
        if not all(map(self._faults.before, group.requests)):
            return None
        inputs = [request.input for request in group.requests]
        try:
            return group.plan.divide(self.forward(group.plan.join(inputs)), inputs)
        except (Exception, SystemExit) as error:
            cause = causes.summary(error)
            self.events.warn(
                f"a pass for {len(inputs)} requests failed, so each runs alone: {cause}"
            )
            self._faults.check()
            return None
