"""TF Serving's `tf_serving_warmup_requests`: a TFRecord file of PredictionLog messages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tensorferry.errors import DecodeError, EncodeError, TooLarge, quoted
from tensorferry.files.binary import tfrecord
from tensorferry.files.disk import FileBudget
from tensorferry.interop.arrays import tensor_from
from tensorferry.interop.bounds import Budget, within
from tensorferry.interop.protobuf import ProtoFields, sized_field
from tensorferry.interop.tensor_proto import tensor_in, tensor_pieces

MAX_RECORDS = 1000  # TF Serving's own limit
DEFAULT_SIGNATURE = "serving_default"

# Protobuf field numbers, in PredictionLog, Input and Feature.
_PREDICT = 6
_STREAMED = 7
_KINDS = {2: "classify", 3: "regress", 4: "multi-inference", _PREDICT: "predict"}
_KINDS[_STREAMED] = "streamed predict"
_SESSION_RUN = 5
_PLAIN = 1
_WITH_CONTEXT = 2
_BYTES = 1
_FLOATS = 2
_INTS = 3


class WarmupRequest(NamedTuple):
    inputs: Mapping[str, Any]
    model: str = ""
    signature: str = DEFAULT_SIGNATURE
    kind: str = "predict"
    version: int | str | None = None  # a number or a label
    output_filter: Sequence[str] = ()


def read_warmup(data: bytes) -> list[WarmupRequest]:
    requests = []
    budget = FileBudget()
    for number, record in enumerate(tfrecord.read_records(data), 1):
        if number > MAX_RECORDS:
            raise _too_many("more")
        with within(f"record {number}"):
            requests += _requests(ProtoFields(memoryview(record), budget))
        if len(requests) > MAX_RECORDS:
            raise _too_many("more requests")
    return requests


def write_warmup(requests: Sequence[WarmupRequest]) -> bytes:
    """Only predict requests can be written, and only their inputs, model and signature."""
    if len(requests) > MAX_RECORDS:
        raise _too_many(f"{len(requests):,}")
    records = []
    for number, request in enumerate(requests, 1):
        with within(f"record {number}"):
            records.append(_record(request))
    return tfrecord.write_records(records)


def _requests(log: ProtoFields) -> list[WarmupRequest]:
    """One, or each of a stream's."""
    field = next((field for field in _KINDS if field in log), None)
    if field is None:
        got = "a session run" if _SESSION_RUN in log else "another message, perhaps training data"
        raise DecodeError(f"expected a PredictionLog of {', '.join(_KINDS.values())}, got {got}")
    kind = _KINDS[field]
    entry = log.message(field)
    if 1 not in entry:
        raise DecodeError(f"expected a {kind} log with a request, got one without")
    if field == _STREAMED:
        return [_request(request, "predict") for request in entry.messages(1)]
    return [_request(entry.message(1), kind)]


def _request(request: ProtoFields, kind: str) -> WarmupRequest:
    tasks = request.messages(1) if kind == "multi-inference" else []
    specs = [task.message(1) for task in tasks or [request]]
    spec = specs[0]
    return WarmupRequest(
        _inputs(request) if kind == "predict" else _examples(request.message(2)),
        spec.text(1),
        ", ".join(spec.text(3) or DEFAULT_SIGNATURE for spec in specs),
        kind,
        spec.message(2).integer(1) if 2 in spec else spec.text(4) or None,
        request.texts(3) if kind == "predict" else (),
    )


def _inputs(request: ProtoFields) -> dict[str, Any]:
    inputs = {}
    for name, tensor in request.mapping(2).items():
        with within(f"input {quoted(name)}"):
            inputs[name] = tensor_in(tensor)
    return inputs


def _record(request: WarmupRequest) -> bytes:
    if request.kind != "predict":
        raise EncodeError(
            f"only predict requests can be written, and this one is {request.kind}; "
            "keep the file as it is, or convert its record to another format"
        )
    spec = [*sized_field(1, _utf8(request.model)), *sized_field(3, _utf8(request.signature))]
    pieces = sized_field(1, *spec)
    for name, value in request.inputs.items():
        with within(f"input {quoted(name)}"):
            tensor = sized_field(2, *tensor_pieces(value))
        pieces += sized_field(2, *sized_field(1, _utf8(name)), *tensor)
    return b"".join(sized_field(_PREDICT, *sized_field(1, *pieces)))


def _utf8(name: str) -> bytes:
    try:
        return name.encode()
    except UnicodeEncodeError:
        raise EncodeError(f"expected a name in Unicode, got {quoted(name)}") from None


def _too_many(got: str) -> TooLarge:
    return TooLarge(
        f"expected at most {MAX_RECORDS:,} records, as TF Serving does, got {got}; keep fewer"
    )


def _examples(request_input: ProtoFields) -> dict[str, Any]:
    """The `tf.train.Example`s of a classify or regress request, as one value with a batch axis.

    Each feature is `[examples, values]`, or a list by example if their lengths differ.
    """
    has_context = _WITH_CONTEXT in request_input
    listing = request_input.message(_WITH_CONTEXT if has_context else _PLAIN)
    context = _features(listing.message(2)) if has_context else {}
    examples = [_features(example) for example in listing.messages(1)]
    if not examples:
        raise DecodeError("expected a request with at least one tf.train.Example, got none")
    batch = {}
    for name in dict.fromkeys(name for features in (*examples, context) for name in features):
        with within(f"feature {quoted(name)}"):
            listing.budget.take_items(len(examples))
            column = [features.get(name, context.get(name)) for features in examples]
            batch[name] = _column(column, listing.budget)
    return batch


def _features(example: ProtoFields) -> dict[str, ProtoFields]:
    return example.message(1).mapping(1)


def _column(features: list[ProtoFields | None], budget: Budget) -> Any:
    kinds = {kind for kind in (_BYTES, _FLOATS, _INTS) for f in features if f and kind in f}
    if len(kinds) > 1:
        raise DecodeError("expected one of bytes, floats and integers in all examples, got a mix")
    kind = kinds.pop() if kinds else _BYTES
    # The context's feature is one object in every row, so it is parsed once.
    lists = {feature: feature.message(kind) for feature in dict.fromkeys(features) if feature}
    if kind == _BYTES:
        return [_strings(lists[feature], budget) if feature else [] for feature in features]

    dtype = torch.float32 if kind == _FLOATS else torch.int64
    octets = {
        feature: values.fixed(1, 4) if kind == _FLOATS else values.varints(1).view("u1").data
        for feature, values in lists.items()
    }
    rows = [octets[feature] if feature else memoryview(b"") for feature in features]
    # Count the repeats of a context feature before they are allocated.
    budget.take_bytes(sum(map(len, rows)) - sum(map(len, octets.values())))
    if len(set(map(len, rows))) > 1:
        return [tensor_from(row, dtype, (len(row) // dtype.itemsize,), budget) for row in rows]
    shape = len(rows), len(rows[0]) // dtype.itemsize
    return tensor_from(memoryview(b"".join(rows)), dtype, shape, budget)


def _strings(values: ProtoFields, budget: Budget) -> list[bytes]:
    blobs = values.blobs(1)
    budget.take_items(len(blobs))
    budget.take_bytes(sum(map(len, blobs)))
    return [blob.tobytes() for blob in blobs]
