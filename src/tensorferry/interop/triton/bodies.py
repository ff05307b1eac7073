"""The HTTP bodies of the Open Inference Protocol, as Triton and its client write them.

A body is JSON, then the bytes of each binary tensor. `json_size` is the JSON's length, which
travels in the header named by `SIZE_HEADER`. A BYTES tensor is read as nested lists of bytes.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from tensorferry.errors import (
    DecodeError,
    EncodeError,
    InvalidInput,
    TooLarge,
    listed,
    quoted,
    suggestion,
)
from tensorferry.interop.arrays import to_array
from tensorferry.interop.bounds import MAX_GROWTH_BYTES, Budget, shown, within
from tensorferry.interop.json_text import MAX_JSON_VALUES, dump_json, object_end, parse_json
from tensorferry.interop.protobuf import Piece
from tensorferry.interop.triton.classes import Labels, top_classes
from tensorferry.interop.triton.forms import Form, form_of
from tensorferry.interop.triton.messages import WANTS_FINAL
from tensorferry.interop.triton.tensors import parameters_of, read_tensor, write_tensor
from tensorferry.protocol.triton import SIZE_HEADER
from tensorferry.wire.header import MAX_CACHED_BYTES, remember

_NO_BYTES = memoryview(b"")
_SEQUENCE = ("sequence_id", "sequence_start", "sequence_end")
# The parameters that the protocol defines. It lets a server ignore `priority` and `timeout`.
_OF_A_REQUEST = (*_SEQUENCE, "binary_data_output", "priority", "timeout", WANTS_FINAL)
_OF_A_TENSOR = {"input": ("binary_data_size",), "output": ("binary_data", "classification")}
_REQUEST_FIELDS = ("id", "inputs", "outputs", "parameters", "model_name", "model_version")
_LEADING_ID = re.compile(rb'\{"id": ?"([ !#-[\]-~]*)",')  # as clients write it, with no escapes

Written = tuple[dict[str, Any], Piece]  # a tensor's entry, and its bytes


class RequestedOutput(NamedTuple):
    name: str
    binary: bool = True
    class_count: int = 0  # 0 for the tensor itself


class Request(NamedTuple):
    inputs: dict[str, Any]
    outputs: tuple[RequestedOutput, ...] = ()  # none means all
    binary_data_output: bool = False
    id: str | None = None
    form: Form | None = None  # shared by requests that differ only in their ids and their numbers


class Response(NamedTuple):
    outputs: dict[str, Any]
    model_name: str | None
    model_version: str | None
    id: str | None


_known: dict[object, Request] = {}  # without their inputs


def read_request(body: memoryview, json_size: int | None, *, in_session: bool = False) -> Request:
    """Tensors borrow the body's memory where it is writable and aligned.

    A request may name a sequence only `in_session`, that is, if the front has seen to it.
    Raises `DecodeError`, `TooLarge`, or `InvalidInput` for a feature that is not supported.
    """
    if not json_size or not 0 < json_size <= min(len(body), MAX_CACHED_BYTES):
        return request_from_json(*_split(body, json_size), in_session=in_session)
    head = body[:json_size].tobytes()
    binary = body[json_size:]
    named = _LEADING_ID.match(head)
    key = head[named.end() :] if named else head, not named, len(binary), in_session
    if (known := _known.get(key)) and (form := known.form):
        inputs = form.tensors(map(binary.__getitem__, form.spans))
        request_id = named[1].decode() if named else known.id
        return Request(inputs, known.outputs, known.binary_data_output, request_id, form)
    document = parse_json(head)
    request = request_from_json(document, binary, in_session=in_session)
    if all(entry.get("data") is None for entry in document["inputs"]):
        request = request._replace(form=form_of(request.inputs, len(binary)))
        remember(_known, key, request._replace(inputs={}), json_size)
    return request


def read_saved_request(
    body: memoryview, json_size: int | None
) -> tuple[Request, dict[str, Any], dict[str, Any]]:
    """Read a request from a file, and return its sequence parameters and its custom ones too.

    A server has to refuse those, but a saved request's tensors are usable without them.
    """
    document, binary = _split(body, json_size)
    parameters = parameters_of(_fields(document, "inputs"))
    sequence = {name: parameters.pop(name) for name in _SEQUENCE if parameters.get(name)}
    custom = _take_custom(document)
    return request_from_json(document, binary), sequence, custom


def request_from_json(
    document: object, binary: memoryview = _NO_BYTES, *, in_session: bool = False
) -> Request:
    """The request in JSON that is already parsed, with any bytes that followed it."""
    fields = _fields(document, "inputs")
    request = without_tensors(fields, in_session=in_session)
    return request._replace(inputs=_read_tensors(fields, "input", binary))


def without_tensors(fields: dict[str, Any], *, in_session: bool) -> Request:
    """What a request asks for, with no inputs."""
    parameters = parameters_of(fields)
    for name in () if in_session else _SEQUENCE:
        if parameters.get(name):  # 0, "" and false all mean that there is no sequence
            raise InvalidInput(
                f"Triton's sequences ({quoted(name)}) are not supported here; they need a "
                "sequence_id, the native or the Ray engine, a /v2/ route and at most 8 MiB of JSON"
            )
    if custom := _take_custom(fields):
        raise InvalidInput(
            f"Triton's custom parameters ({listed(custom)}) are not supported; "
            "send each value that the model takes as one of the inputs"
        )
    all_binary = _typed(parameters, "binary_data_output", bool, False)
    outputs = []
    for name, entry in _entries(fields, "output"):
        with within(f"output {quoted(name)}"):
            asked = parameters_of(entry)
            count = _typed(asked, "classification", int, 0)
            if count < 0:
                raise DecodeError(f"expected a classification from 0 up, got {shown(count)}")
            is_binary = _typed(asked, "binary_data", bool, all_binary)
            outputs.append(RequestedOutput(name, is_binary, count))
    request_id = _typed(fields, "id", str, None)
    return Request({}, tuple(outputs), all_binary, request_id)


def read_response(body: memoryview, json_size: int | None) -> Response:
    document, binary = _split(body, json_size)
    if isinstance(document, dict) and "error" in document:
        raise DecodeError(f"expected outputs, got the error {quoted(document['error'], 400)}")
    fields = _fields(document, "outputs")
    about = [_typed(fields, key, str, None) for key in ("model_name", "model_version", "id")]
    return Response(_read_tensors(fields, "output", binary), *about)


def write_response(
    model_name: str,
    model_version: str,
    request: Request,
    outputs: Mapping[str, Any],
    labels: Labels = None,
    *,
    by_row: Collection[str] = (),
) -> tuple[bytes, int | None]:
    """The body, and its `json_size`, which is None if no output is binary."""
    tensors = write_outputs(request, outputs, labels, by_row=by_row)
    head = response_head(model_name, model_version, [entry for entry, _ in tensors])
    return _joined(with_id(head, request.id), tensors)


def response_head(model_name: str, model_version: str, entries: list[dict[str, Any]]) -> bytes:
    """The JSON, without an id. Floats that are not finite are written NaN, Infinity and -Infinity.

    Triton's client reads those, and a strict parser refuses them.
    """
    document = {"model_name": model_name, "model_version": model_version, "outputs": entries}
    return dump_json(document, allow_nan=True)


def with_id(head: bytes, request_id: str | None) -> bytes:
    if request_id is None:
        return head
    return b'{"id":%b,%b' % (dump_json(request_id, allow_nan=False), head[1:])


def write_outputs(
    request: Request, outputs: Mapping[str, Any], labels: Labels, *, by_row: Collection[str]
) -> list[Written]:
    """For the outputs in `by_row`, `class_count` ranks each row of the first axis.

    An output that is None is absent. float8 is widened to FP32.
    Raises `InvalidInput` for an output that cannot be given as asked, or `TooLarge`.
    """
    present = {name: value for name, value in outputs.items() if value is not None}
    everything = [RequestedOutput(name, request.binary_data_output) for name in present]
    tensors = []
    json_values = 0
    for name, binary, class_count in request.outputs or everything:
        if name not in present:
            hint = suggestion(name, present)
            raise InvalidInput(
                f"there is no output {quoted(name)}{hint}; expected {listed(present)}"
            )
        with within(f"output {quoted(name)}"):
            try:
                array = to_array(present[name])
                if class_count:
                    array = top_classes(array, class_count, labels, batched=name in by_row)
                json_values += 0 if binary else math.prod(array.shape)
                if json_values > MAX_JSON_VALUES:
                    raise TooLarge(
                        f"expected at most {MAX_JSON_VALUES:,} values in JSON, got "
                        f"{json_values:,}; ask for binary_data"
                    )
                tensors.append(write_tensor(name, array, binary=binary))
            except EncodeError as error:  # asking for other outputs, or another form, would work
                raise InvalidInput(str(error)) from None
    return tensors


def write_request(request: Request) -> tuple[bytes, int | None]:
    """The body, with every input in binary, and its `json_size`. Raises `EncodeError`."""
    tensors = []
    for name, value in request.inputs.items():
        with within(f"input {quoted(name)}"):
            tensors.append(write_tensor(name, to_array(value), binary=True))
    fields: dict[str, Any] = {}
    for name, binary, class_count in request.outputs:
        asked = {"binary_data": binary} | ({"classification": class_count} if class_count else {})
        fields.setdefault("outputs", []).append({"name": name, "parameters": asked})
    if request.binary_data_output:
        fields["parameters"] = {"binary_data_output": True}
    head = dump_json(fields | {"inputs": [entry for entry, _ in tensors]}, allow_nan=True)
    return _joined(with_id(head, request.id), tensors)


def _take_custom(fields: dict[str, Any]) -> dict[str, Any]:
    """Remove and return the fields and the parameters that the protocol does not define."""

    def take(given: dict[str, Any], known: tuple[str, ...]) -> dict[str, Any]:
        return {name: given.pop(name) for name in list(given) if name not in known}

    custom = take(fields, _REQUEST_FIELDS) | take(parameters_of(fields), _OF_A_REQUEST)
    for role, known in _OF_A_TENSOR.items():
        for name, entry in _entries(fields, role):
            with within(f"{role} {quoted(name)}"):
                taken = take(parameters_of(entry), known)
            custom |= {f"{name[:80]}.{key}": value for key, value in taken.items()}
    return custom


def _split(body: memoryview, json_size: int | None) -> tuple[Any, memoryview]:
    if json_size is None:
        json_size = object_end(body) or len(body)
    elif json_size == 0:
        raise InvalidInput(
            f"Triton's raw binary requests ({SIZE_HEADER}: 0) are not supported; "
            "start the body with JSON that names the input, its shape and its datatype"
        )
    elif not 0 < json_size <= len(body):
        raise DecodeError(
            f"expected an {SIZE_HEADER} from 1 to the body's {len(body):,} bytes, "
            f"got {shown(json_size)}"
        )
    return parse_json(body[:json_size]), body[json_size:]


def _joined(head: bytes, tensors: list[Written]) -> tuple[bytes, int | None]:
    has_binary = any("data" not in entry for entry, _ in tensors)
    return b"".join([head, *(data for _, data in tensors)]), len(head) if has_binary else None


def _fields(document: object, key: str) -> dict[str, Any]:
    if not isinstance(document, dict) or not isinstance(document.get(key), list):
        raise DecodeError(
            f'expected JSON such as {{"{key}": [{{"name": "x", "shape": [2], "datatype": "FP32", '
            f'"data": [0, 1]}}]}}, got {shown(document)}'
        )
    return document


def _typed(fields: dict[str, Any], key: str, kind: type, default: Any) -> Any:
    value = fields.get(key)
    if value is not None and type(value) is not kind:
        raise DecodeError(f"expected {quoted(key)} to be {kind.__name__}, got {shown(value)}")
    return default if value is None else value


def _entries(fields: dict[str, Any], role: str) -> Iterator[tuple[str, dict[str, Any]]]:
    seen = set()
    for entry in _typed(fields, f"{role}s", list, ()):
        if not isinstance(entry, dict) or not isinstance(name := entry.get("name"), str):
            raise DecodeError(
                f"expected each {role} to be an object with a name, got {shown(entry)}"
            )
        if name in seen:
            raise DecodeError(f"{role} {quoted(name)} is listed more than once")
        seen.add(name)
        yield name, entry


def _read_tensors(fields: dict[str, Any], role: str, binary: memoryview) -> dict[str, Any]:
    # No tensor here can outgrow its bytes or its JSON, so only the items need counting.
    budget = Budget(len(binary) + MAX_GROWTH_BYTES)
    values = {}
    used = 0
    for name, entry in _entries(fields, role):
        with within(f"{role} {quoted(name)}"):
            values[name], size = read_tensor(entry, binary[used:], budget)
        used += size
    rest = binary[used:]
    if rest and (used or len(rest) > 64 or rest.tobytes().strip()):  # JSON may end in a newline
        raise DecodeError(
            f"expected {used:,} bytes after the JSON, got {len(binary):,}; "
            f"each binary {role} needs a binary_data_size among its parameters"
        )
    return values
