"""Takes a batch of requests through a handler's hooks.

Hooks run inside `with request.during(...):`, so an exception fails one request and not its batch.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import torch

from tensorferry.errors import Error, InvalidInput, listed, quoted, suggestion
from tensorferry.runner import causes, devices, outputs, streaming
from tensorferry.runner.batching.batcher import Batcher, Group
from tensorferry.runner.casting import Cast
from tensorferry.runner.faults import Faults
from tensorferry.runner.intake import Intake, Records
from tensorferry.runner.loading import adapt
from tensorferry.runner.loading.aot import AotModel
from tensorferry.runner.request import Events, Request, Values
from tensorferry.runner.sessions.keeper import Keeper
from tensorferry.runner.settings import Settings
from tensorferry.runner.state.reach import Reach
from tensorferry.runner.state.sharing import Sharing
from tensorferry.runner.state.snapshot import HandlerState
from tensorferry.torch_internals import graphs_compiled
from tensorferry.wire.header import remember
from tensorferry.wire.signature import Signature, as_arguments
from tensorferry.wire.tensors import map_tensors

_NO_MODE = contextlib.nullcontext()
_GUESSED_RANGE = (
    "That range is guessed from the embedding that the examples feed, and is enforced because a "
    "bad index would make the device unusable. If the model takes other values, declare the input "
    "with values=(None, None), and pack the model again"
)


class Runner:
    """One model. `startup.start` makes it ready; then call `admit` and `run` in inference mode.

    `own_hooks` are the names of those hooks that the handler's class overrides. `focus` takes a
    request's index, and is entered while a hook runs for that request alone.
    """

    def __init__(
        self,
        handler: Any,
        own_hooks: Set[str],
        folder: Path,
        settings: Settings,
        events: Events,
        focus: Callable[[int], contextlib.AbstractContextManager[object]],
    ) -> None:
        self._focus = focus
        self.handler = handler
        self.own_hooks = own_hooks
        self.folder = folder
        self.settings = settings
        self.events = events
        self.loaded: Any = None  # the default `load`'s result, which a handler may wrap
        self.notes: list[str] = []  # information for the user on how the model is run
        self.warnings: list[str] = []  # likely mistakes in the model or its setup
        self.keeps_state = False  # each worker keeps one, which its callers share
        self.swaps_state = False  # it lies in the model, so each request runs alone with its own
        self.sessions = Keeper()
        self.findings: dict[str, Any] = {}  # files for `pack` to store, as plain data
        self.examples: dict[str, bytes] = {}  # encoded as messages, by name
        self.first_outputs: Any = None  # the reply to the first example
        self.yields = False  # whether `forward` gave an iterator for an example
        self.records = Records()
        self._graphs_before_loading = graphs_compiled()
        self.intake = Intake(adapt.ANYTHING)
        self._checked_forms: dict[object, None] = {}  # each `Request.form` that passed the check
        self.batcher = Batcher(on_cpu=handler.device.type == "cpu")
        self.state = HandlerState(handler, own_hooks)
        self.sharing = Sharing(dict, handler.device)
        self.passes_can_be_undone = True  # false if each writes to a tensor too large to copy
        self.cast = settings.dtype and Cast(settings.dtype, handler.device)
        self._takes_value_as_it_is = not self.cast and own_hooks.isdisjoint({"prepare", "finish"})
        self._has_reported_sharing = False
        self.transfer = devices.transfer_for(handler.device)
        self._faults = Faults(self.transfer, events)

    @property
    def signature(self) -> Signature:
        """As callers see it, so without the inputs that a session supplies."""
        return (self.sessions.declared or self.intake).signature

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

    def compiles(self) -> bool:
        """Whether torch.compile has a part in the model, by the setting or by the user's code."""
        return self.settings.compile is not None or graphs_compiled() > self._graphs_before_loading

    def reach(self) -> Reach:
        """The model, and all else that the handler can reach."""
        return self.state.reach(self.loaded)

    def layers(self) -> list[torch.nn.Module]:
        return self.reach().layers()

    def admit(self, requests: Sequence[Request]) -> None:
        """Check each pending request."""
        for request in requests:
            if request.pending and request.is_late():
                request.abandon()
            elif request.pending and (request.session or self.sessions.refusal):
                with request.during("decode"):
                    self.sessions.admit(request)
                    if request.form not in self._checked_forms:
                        self._check(request)
            elif request.pending and request.form not in self._checked_forms:
                with request.during("decode"):
                    self._check(request)

    def run(self, requests: Sequence[Request]) -> None:
        """Give each admitted request its output or its error."""
        has_streams = False
        waiting = []
        for request in requests:
            if request.pending and request.wants_stream:
                values = self._stream(request)
                if request.session:
                    values = self.sessions.stream(request, request.session, values)
                request.settle(values)
                has_streams = True
            elif request.session and request.pending and self.sessions.found:
                self.sessions.run(
                    request, request.session, self._run_alone, more_follow=len(requests) > 1
                )
            elif request.pending:
                waiting.append(request)
        if len(waiting) > 1 and self.batcher.plans:
            try:
                self._run_together(waiting, more_follow=has_streams)
            except (Exception, SystemExit) as error:  # from a check, and so no request's fault
                self.events.warn(f"batching: these requests run alone: {causes.summary(error)}")
        for request in waiting:
            if self._takes_value_as_it_is and request.pending and not request.is_late():
                request.input = request.value
            elif request.pending and self._may_start(request):
                self._prepare(request)
            self._complete(request, more_follow=has_streams or request is not waiting[-1])
        self._faults.check()

    def prepared(self, value: Any) -> Any:
        if "prepare" not in self.own_hooks:
            return value
        with self._precision():
            prepared = self.handler.prepare(value)
        return dict(prepared) if isinstance(prepared, Mapping) else prepared

    def finished(self, output: Any, value: Any) -> Any:
        if not self.cast:
            return self.handler.finish(output, value)
        with self._precision():
            return self.handler.finish(output, value)

    def _precision(self) -> contextlib.AbstractContextManager[None]:
        """Any hook may call a part of the model, whose weights `dtype` has cast."""
        return self.cast.mode() if self.cast else _NO_MODE

    def forward(self, value: Any) -> Any:
        if not self.settings.gradients and not self.cast:
            return self._call_hook(value)
        with self._modes():
            # autograd refuses inference tensors
            value = map_tensors(value, torch.clone) if self.settings.gradients else value
            output = self._call_hook(value)
        if isinstance(output, Iterator):
            output = streaming.stepping_in(self._modes, output)
        return outputs.detached(output) if self.settings.gradients else output

    @contextlib.contextmanager
    def _modes(self) -> Iterator[None]:
        with contextlib.ExitStack() as modes:
            if self.settings.gradients:
                modes.enter_context(torch.inference_mode(False))
                modes.enter_context(torch.enable_grad())
            if self.cast:
                modes.enter_context(self.cast.mode(is_forward=True))
            yield

    def _call_hook(self, value: Any) -> Any:
        value = self.transfer.to_device(value)
        if self.cast:
            value = self.cast.inputs(value)
        args, kwargs = self.records.rebuilt(*as_arguments(value))
        if self.settings.kwargs:
            kwargs = {**kwargs, **self.settings.kwargs}
        return self.handler.forward(*args, **kwargs)

    def _check(self, request: Request) -> None:
        value, warnings = self.intake.admit(request.value)
        if warnings:
            if warnings.values and self.bad_index_is_fatal:
                raise InvalidInput(f"{warnings.values}. {_GUESSED_RANGE}")
            request.shape_warning, request.range_warning = warnings
        is_as_sent = value is request.value and warnings is None
        if is_as_sent and request.form is not None and self.intake.checks_only_forms():
            remember(self._checked_forms, request.form, None, 0)
        request.value = value

    def _run_alone(self, request: Request, *, more_follow: bool) -> None:
        if self._takes_value_as_it_is:
            request.input = request.value
        elif self._may_start(request):
            self._prepare(request)
        self._complete(request, more_follow=more_follow)

    def _run_together(self, requests: list[Request], *, more_follow: bool) -> None:
        """Stop once a hook leaves data for another. The requests that remain then run alone."""
        self.sharing.begin()
        for request in requests:
            if self._may_start(request):
                self._prepare(request, may_repeat=True, more_follow=request is not requests[-1])
            if self._has_shared_data(after_prepare=True):
                self._complete(request, more_follow=True)
                return
        groups = self.batcher.groups([request for request in requests if request.pending])
        for group in groups:
            shares = self._run_joined(group) if len(group.requests) > 1 else None
            if self._has_shared_data():
                self.sharing.undo()
                return
            calls_hooks = shares is None or "finish" in self.own_hooks
            for index, request in enumerate(group.requests):
                is_last = group is groups[-1] and (request is group.requests[-1] or not calls_hooks)
                if shares is not None or self._may_start(request):
                    self._complete(request, shares, index, more_follow=more_follow or not is_last)
                if calls_hooks and self._has_shared_data():
                    return

    def _has_shared_data(self, *, after_prepare: bool = False) -> bool:
        changes = self.sharing.changes(after_prepare=after_prepare)
        if changes and not self._has_reported_sharing:
            self._has_reported_sharing = True
            self.events.warn(
                f"batching: a hook has written to {listed(changes, 3)}, which another hook can "
                "read. Whenever that happens, the rest of the batch runs alone"
            )
        return bool(changes)

    def _may_start(self, request: Request) -> bool:
        """Its deadline may have passed, or the device failed, while the requests before it ran."""
        if request.is_late():
            request.abandon()
        return request.pending and self._faults.before(request)

    def _prepare(
        self, request: Request, *, may_repeat: bool = False, more_follow: bool = False
    ) -> None:
        with request.during("decode"), self._focus(request.index):
            request.input = self._input_for(request, may_repeat=may_repeat)
            if more_follow and "prepare" in self.own_hooks:
                # `prepare` may reuse its output buffer for the next request.
                request.input = copy.deepcopy(request.input)
        self._faults.after(request)

    def _input_for(self, request: Request, *, may_repeat: bool = False) -> Any:
        value = request.value
        # The hooks may change their input, which `finish` or a second `prepare` needs as it was.
        if "finish" in self.own_hooks or (may_repeat and "prepare" in self.own_hooks):
            value = map_tensors(value, torch.clone)
        value = self.prepared(value)
        if self.cast:
            self.cast.check_input(value)
        return value

    def _complete(
        self,
        request: Request,
        shares: list[Any] | None = None,
        index: int = 0,
        *,
        more_follow: bool,
    ) -> None:
        """Finish a prepared request: from its share of a pass, or else from a pass of its own."""
        if not request.pending or not self._faults.before(request):
            return
        request.batch_size = 1 if shares is None else len(shares)
        with request.during("forward"), self._focus(request.index):
            output = self.forward(request.input) if shares is None else shares[index]
            if type(output) is not torch.Tensor and isinstance(output, Iterator):
                request.yields = True
                streaming.settle_as_list(request, self._replies_from(request, output))
            else:
                reply = request.message_for(self._finish(request, output))
                request.settle(reply)
                # The model may reuse its output buffer, so copy it if another call follows.
                self.transfer.to_host(reply, snapshot=more_follow, segment_for=request.segment_for)
        self._faults.after(request)

    def _finish(self, request: Request, output: Any) -> Any:
        if self.cast:
            self.cast.check_output(output, request.input)
        reply = self.finished(output, request.value)
        if request.session:
            self.sessions.note_reply(request, request.session, reply)
        return reply

    def _stream(self, request: Request) -> Values:
        """Run the hooks lazily, when the host starts to send this stream.

        They may leave state for the iterator, which another request's call would overwrite.
        """
        if request.is_late():
            request.abandon()
            return
        if not self._faults.before(request):
            return
        request.batch_size = 1
        try:
            with self._focus(request.index):
                request.input = self._input_for(request)
                output = self.forward(request.input)
                request.yields = isinstance(output, Iterator)
                values = output if request.yields else iter([output])
                yield from self._replies_from(request, values)
        finally:
            self._faults.check(request)

    def _replies_from(self, request: Request, values: Iterator[Any]) -> Values:
        finish = functools.partial(self._finish, request)
        return streaming.replies(request, values, finish, self.transfer)

    def _run_joined(self, group: Group) -> list[Any] | None:
        """Each request's output from one shared pass, or None if that pass fails."""
        assert group.plan
        if not all(map(self._faults.before, group.requests)):
            return None
        inputs = [request.input for request in group.requests]
        started = time.perf_counter()
        try:
            output = self.forward(group.plan.join(inputs))
            if self.cast and self.cast.has_overflowed():
                raise OverflowError("a value does not fit float16")
            return group.plan.divide(output, inputs)
        except (Exception, SystemExit) as error:
            cause = causes.summary(error)
            self.events.warn(
                f"a pass for {len(inputs)} requests failed, so each runs alone: {cause}"
            )
            self._faults.check()
            return None
        finally:
            for request in group.requests:
                request.seconds["forward"] += time.perf_counter() - started
