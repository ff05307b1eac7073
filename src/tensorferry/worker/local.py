"""The caller's own process as a host: what `tensorferry.load` returns."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import json
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from ts.service import Service
from ts.utils.util import PredictionException, list_classes_from_module

from tensorferry.errors import (
    Error,
    InferenceError,
    InvalidInput,
    SessionLost,
    TooLarge,
    Unavailable,
    printable,
)
from tensorferry.files.mar import MANIFEST
from tensorferry.interop.replies import read_any_reply
from tensorferry.protocol import arguments, ids
from tensorferry.protocol.arguments import UNSET, Device, Fields
from tensorferry.protocol.notices import USUAL_LIMIT_BYTES
from tensorferry.protocol.service import JSON_FIELD
from tensorferry.protocol.sessions import Carried
from tensorferry.runner import causes
from tensorferry.runner.core import Runner
from tensorferry.runner.request import Limit, Request, Values
from tensorferry.wire.decoder import decode
from tensorferry.wire.encoder import Message
from tensorferry.wire.signature import Signature, signature_from_plain
from tensorferry.worker.context import describe_batch, import_handler, new_metrics
from tensorferry.worker.exchange import Exchange, Reader, body_in
from tensorferry.worker.isolation import Isolation
from tensorferry.worker.stock import configured_gpu

_LIMIT = Limit(USUAL_LIMIT_BYTES, f"over a server's usual limit of {USUAL_LIMIT_BYTES:,}")


class LocalModel:
    """A handler in this process, called as a `Client` calls one on a server.

    `handler` is the handler object, for a test to look at or change. If the model has state, this
    object is one session by itself.
    """

    def __init__(
        self,
        folder: Path,
        kind: type[Any] | None,
        originals: Mapping[Path, Path],
        on_close: Callable[[], None],
        complete_context: Callable[[Any], None],
    ) -> None:
        """`folder` is an unpacked archive. `kind` is a class to use in place of its handler."""
        self._on_close = on_close
        self._isolation = Isolation(folder, originals, shares_modules=kind is not None)
        self._host = _LocalHost()
        self._ids = map("local-{}".format, itertools.count(1))
        self._open_stream: _Stream | None = None
        with self._isolation.running():
            self._context = context = _new_context(folder)
            context.tensorferry_host = self._host
            complete_context(context)
            self.handler = kind() if kind else _handler_in(folder, context.manifest["model"])
            try:
                with self._on_its_gpu():
                    self.handler.initialize(context)
            except Error as error:
                raise self._host.with_cause(error)  # noqa: B904
        self._host.cause = None
        self._own_state: Carried | None = None
        self._needs_session = False  # as it would on a server
        if keeper := hasattr(self._host, "runner") and self._host.runner.sessions:
            self._needs_session = bool(keeper.refusal)
            self._own_state = Carried() if keeper.declared else None
            keeper.refusal = keeper.refusal if keeper.declared else ""  # found state stays in place

    def predict(
        self,
        value: Any = UNSET,
        *,
        outputs: Iterable[str] | None = None,
        device: Device = None,
        fields: Fields | None = None,
        request_id: str | None = None,
    ) -> Any:
        """Like `Client.predict`. An error raised in a hook keeps the hook's traceback."""
        arguments.check_one_of(value, outputs, fields)
        with self._undone_if_failed():
            return self._predict(self._own_state, value, outputs, device, request_id, fields)

    def stream(
        self,
        value: Any,
        *,
        outputs: Iterable[str] | None = None,
        device: Device = None,
        request_id: str | None = None,
    ) -> Generator[Any, None, None]:
        """Like `Client.stream`. The handler runs only as you iterate."""
        return self._stream(self._own_state, value, outputs, device, request_id)

    def session(self) -> LocalSession:
        """Like `Client.session`: a further state, which starts as the model was loaded."""
        self._require_tensor_handler("only a TensorHandler has sessions")
        if obstacle := self._host.runner.sessions.obstacle:
            raise InvalidInput(obstacle)
        return LocalSession(self)

    def signature(self) -> Signature:
        """Like `Client.signature`."""
        self._require_tensor_handler("only a TensorHandler has a signature")
        question = _fields_of(None, {"ask": "signature"})
        return signature_from_plain(self._call(question, next(self._ids))[0])

    def close(self) -> None:
        """Release the model and delete its unpacked files now, not at garbage collection."""
        self.handler = None
        vars(self._host).clear()
        self._on_close()

    def __enter__(self) -> LocalModel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _predict(
        self,
        state: Carried | None,
        value: Any,
        outputs: Iterable[str] | None,
        device: Device,
        request_id: str | None,
        fields: Fields | None = None,
    ) -> Any:
        with self._named(request_id) as request_id:
            target = arguments.usable_device(device)
            options = arguments.output_options(outputs)
            self._end_stream()
            raw = (
                _fields_of(value, options, state)
                if fields is None
                else arguments.raw_fields(fields)
            )
            reply, _ = self._call(raw, request_id)
            return arguments.moved(state.take(reply)["value"] if state else reply, target)

    def _stream(
        self,
        state: Carried | None,
        value: Any,
        outputs: Iterable[str] | None,
        device: Device,
        request_id: str | None,
    ) -> Generator[Any, None, None]:
        with self._named(request_id) as request_id:
            self._require_tensor_handler("only a TensorHandler can stream")
            target = arguments.usable_device(device)
            options = {**arguments.output_options(outputs), "stream": True, "values": True}
            self._end_stream()
            _, request = self._call(_fields_of(value, options, state), request_id)
            if request is None or not isinstance(values := request.output, Generator):
                raise InferenceError(
                    "the handler overrides handle or inference, and did not run the model"
                )
            stream = self._open_stream = _Stream(request, values, self._step, state)
            try:
                while message := stream.next_message():
                    each = decode(message)
                    yield arguments.moved(each["value"] if state else each, target)
            finally:
                if self.handler is not None:
                    self._step(request, values.close)

    def _end_stream(self) -> None:
        """A stream may keep its state on the handler, so no call runs until it has ended."""
        stream, self._open_stream = self._open_stream, None
        if stream:
            stream.run_to_its_end()

    @contextlib.contextmanager
    def _undone_if_failed(self) -> Iterator[None]:
        """As in any session, a failed call leaves the found state as it was."""
        runner = getattr(self._host, "runner", None)
        found = runner.sessions.found if runner and runner.swaps_state else None
        before = None
        if found:
            self._end_stream()
            with contextlib.suppress(Error):  # a test may have put anything there
                before = found.freeze(found.read())
        try:
            yield
        except Error:
            if found and before is not None:
                with torch.inference_mode():
                    found.write(found.thaw(before))
            raise

    @contextlib.contextmanager
    def _named(self, request_id: str | None) -> Iterator[str]:
        """Gives the call's id, and puts it on an error."""
        request_id = next(self._ids) if request_id is None else ids.checked(request_id)
        try:
            yield request_id
        except Error as error:
            error.request_id = request_id
            raise

    def _call(self, fields: Mapping[str, bytes], request_id: str) -> tuple[Any, Request | None]:
        """Calls `handle`, as TorchServe does, because a handler may override it."""
        fields = {name: data for name, data in fields.items() if name != JSON_FIELD}
        batch = [{name: self._as_given(data) for name, data in fields.items()}]
        self._end_stream()
        with self._running(request_id, fields):
            try:
                [body] = self.handler.handle(batch, self._context)
            except Exception as cause:
                refuses = isinstance(cause, PredictionException) and cause.error_code == 400
                error = (InvalidInput if refuses else InferenceError)(causes.summary(cause))
                raise error.with_traceback(cause.__traceback__) from cause
            request, self._host.request = self._host.request, None
            try:
                reply = memoryview(body if isinstance(body, (bytes, bytearray)) else _text(body))
                return read_any_reply(reply, _LIMIT.size).value, request
            except Error as error:
                vars(error).pop("__notes__", None)  # the notes refer to a server's log
                raise self._host.with_cause(error)  # noqa: B904

    def _as_given(self, data: bytes) -> Any:
        """A TensorHandler reads each field's bytes itself."""
        is_parsed = isinstance(data, arguments.Json) and not hasattr(self._host, "runner")
        return json.loads(data) if is_parsed else bytearray(data)

    def _step(self, request: Request, step: Callable[[], bytes | None]) -> bytes | None:
        with self._running(request.id, ["data"]):
            with torch.inference_mode(), request.during("forward"):
                return step()
            raise self._host.with_cause(request.error)

    @contextlib.contextmanager
    def _running(self, request_id: str, fields: Iterable[str]) -> Iterator[None]:
        self._check_open()
        with self._isolation.running(), self._on_its_gpu():
            describe_batch(self._context, [request_id], fields)
            yield

    def _on_its_gpu(self) -> contextlib.AbstractContextManager[object]:
        """Make a bare "cuda" mean the model's GPU within the block, as it does in a worker."""
        gpu_id = self._context.system_properties["gpu_id"]
        return contextlib.nullcontext() if gpu_id is None else torch.cuda.device(gpu_id)

    def _require_tensor_handler(self, reason: str) -> None:
        self._check_open()
        if not hasattr(self._host, "runner"):
            raise InvalidInput(f"{reason}, and this handler is not one; use predict")

    def _check_open(self) -> None:
        if self.handler is None:
            raise Unavailable("the model has been closed")


class LocalSession:
    """What `LocalModel.session` returns."""

    def __init__(self, model: LocalModel) -> None:
        self._model = model
        self._state: Carried | None = Carried()

    def predict(
        self,
        value: Any,
        *,
        outputs: Iterable[str] | None = None,
        device: Device = None,
        request_id: str | None = None,
    ) -> Any:
        """Like `LocalModel.predict`."""
        return self._model._predict(self._open_state(), value, outputs, device, request_id)

    def stream(
        self,
        value: Any,
        *,
        outputs: Iterable[str] | None = None,
        device: Device = None,
        request_id: str | None = None,
    ) -> Generator[Any, None, None]:
        """Like `LocalModel.stream`."""
        return self._model._stream(self._open_state(), value, outputs, device, request_id)

    def close(self) -> None:
        self._state = None

    def __enter__(self) -> LocalSession:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_state(self) -> Carried:
        if self._state is None:
            raise SessionLost("the session has been closed")
        return self._state


class _Stream:
    def __init__(
        self,
        request: Request,
        values: Values,
        step: Callable[..., bytes | None],
        state: Carried | None,
    ) -> None:
        self._step = functools.partial(step, request, lambda: _bytes_of(next(values, None)))
        self._state = state
        self._unread: collections.deque[bytes | Error] = collections.deque()

    def next_message(self) -> bytes | None:
        message = self._unread.popleft() if self._unread else self._next()
        if isinstance(message, Error):
            raise message
        return message

    def run_to_its_end(self) -> None:
        size = 0
        try:
            while message := self._next():
                self._unread.append(message)
                if (size := size + max(len(message), 2**12)) > _LIMIT.size:
                    raise TooLarge(f"the stream's unread values are {_LIMIT.advice}")
        except Error as error:
            self._unread.append(error)

    def _next(self) -> bytes | None:
        message = self._step()
        if message and self._state and "state" in (last := decode(message, copy=False)):
            self._state.take(last)
            return self._step()
        return message


class _LocalHost:
    runner: Runner
    request: Request | None = None  # the latest request
    cause: BaseException | None = None  # the exception that made it fail

    def start(self) -> None:
        self._reader = Reader(self.runner, _LIMIT, _LIMIT)
        for warning in self.runner.warnings:
            print(printable(f"warning: {warning}"), file=sys.stderr)

    def receive(self, data: Sequence[dict[str, Any]], context: Any) -> list[Exchange]:
        [fields] = data
        request = self.request = Request(context.get_request_id(0), self, _LIMIT)
        exchange = Exchange(request)
        with request.during("decode"):
            message = memoryview(body_in(fields))
            self._reader.check_size(len(message))
            self._reader.read(exchange, message)
        return [exchange]

    def reply(self, exchanges: Sequence[Exchange], context: Any) -> list[bytes]:
        replies = (exchange.reply(_LIMIT.size) for exchange in exchanges)
        return [reply if isinstance(reply, bytes) else reply.to_bytes() for reply in replies]

    def failed(self, request: Request, cause: BaseException) -> None:
        self.cause = cause

    def warn(self, text: str) -> None:
        """These warnings are about batching, and a local call is never batched."""

    def device_failed(self) -> None:
        """The request already has the error, and the caller's process must keep running."""

    def with_cause(self, error: Any) -> BaseException:
        """Attach the hook's exception, so that tracebacks and debuggers lead to the hook."""
        cause, self.cause = self.cause, None
        if cause is not None:
            error.__cause__ = cause
            error.__traceback__ = cause.__traceback__
        return error  # type: ignore[no-any-return]


class _FunctionHandler:
    """A module's `handle` function, which TorchServe first calls with no data."""

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self.handle = function

    def initialize(self, context: Any) -> None:
        self.handle(None, context)


def _handler_in(folder: Path, manifest: Mapping[str, str]) -> Any:
    module = import_handler(folder, manifest["handler"])
    if function := getattr(module, manifest["handler"].partition(":")[2] or "handle", None):
        return _FunctionHandler(function)
    classes = list_classes_from_module(module)
    if len(classes) != 1:
        names = ", ".join(kind.__name__ for kind in classes) or "none"
        raise Error(f"TorchServe needs exactly one class in {manifest['handler']}, got {names}")
    return classes[0]()


def _new_context(folder: Path) -> Any:
    manifest = json.loads((folder / MANIFEST).read_bytes())
    name = manifest["model"]["modelName"]
    context = Service(name, str(folder), manifest, None, None, 1, True, new_metrics(name)).context
    config = context.model_yaml_config or {}
    context.system_properties["batch_size"] = config.get("batchSize", 1)
    # Asking for the current GPU starts CUDA, which a model on the CPU must not do.
    context.system_properties["gpu_id"] = configured_gpu(config, default=torch.cuda.current_device)
    return context


def _fields_of(
    value: Any, options: dict[str, Any], state: Carried | None = None
) -> dict[str, bytes]:
    if state:
        value = state.request(value)
        options = {**options, "session": True}
    return {"data": Message(value, {**options, "accept": _LIMIT.size}).to_bytes()}


def _bytes_of(message: Message | None) -> bytes | None:
    return None if message is None else message.to_bytes()


def _text(reply: object) -> bytes:
    return str(reply).encode(errors="replace")
