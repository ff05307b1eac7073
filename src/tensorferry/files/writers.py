"""One writer for each format. Each file is read back, to check that no value has changed."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorferry.errors import EncodeError
from tensorferry.files.binary.numpy_files import write_npy, write_npz
from tensorferry.files.binary.saved_tensors import write_saved
from tensorferry.files.binary.warmup import DEFAULT_SIGNATURE, WarmupRequest, write_warmup
from tensorferry.files.detect import Format
from tensorferry.files.readers import Record, read_contents
from tensorferry.files.text.list_text import write_list_text
from tensorferry.interop.bounds import shown, within
from tensorferry.interop.leaves import difference
from tensorferry.interop.tensor_proto import write_tensor_proto
from tensorferry.interop.triton import bodies as triton
from tensorferry.wire.encoder import encode
from tensorferry.wire.header import BARE_NAME
from tensorferry.wire.structure import unwrapped

# Facts that describe the old file's format, so dropping them loses nothing.
_FORMAT_FACTS = ("tensorferry_version", "json_size", "kind", "notes")


def write_checked(kind: Format, records: Sequence[Record]) -> tuple[bytes, list[Record]]:
    """The file's bytes, and its records as they read back. Raises if a value would change."""
    if kind is Format.WARMUP:
        data = write_warmup([_warmup_request(record) for record in records])
    elif len(records) == 1:
        data = _WRITERS[kind](records[0])
    else:
        raise EncodeError(
            f"{kind} holds one value, got {len(records):,}; take one with --record, "
            "or write a warmup file"
        )
    with within("it could not be read back"):
        written = read_contents(data, kind).records
    for old, new in zip(records, written):
        if change := difference(unwrapped(old.value), unwrapped(new.value)):
            advice = "use --dtype, or" if kind is Format.LIST_TEXT else "use"
            raise EncodeError(f"as {kind}, {change}; {advice} safetensors, which holds any value")
    return data, written


def left_behind(records: Sequence[Record], written: Sequence[Record]) -> list[str]:
    """The names of the metadata, such as a request's id, that the new file does not keep."""
    lost = (
        name
        for old, new in zip(records, written)
        for name, fact in old.facts.items()
        if name not in _FORMAT_FACTS and str(new.facts.get(name)) != str(fact)
    )
    return list(dict.fromkeys(lost))


def _unnamed(record: Record) -> Any:
    value = unwrapped(record.value)
    if isinstance(value, dict):
        names = ", ".join(map(shown, list(value)[:20]))
        raise EncodeError(
            f"the format holds one tensor and no names, got {names or 'an empty dict'}; "
            "take one with --pick"
        )
    return value


def _named(record: Record) -> dict[str, Any]:
    value = record.value if isinstance(record.value, dict) else {BARE_NAME: record.value}
    for key in value:
        if not isinstance(key, str):
            raise EncodeError(f"expected names that are text, got the key {shown(key)}")
    return value


def _warmup_request(record: Record) -> WarmupRequest:
    facts = record.facts
    about = facts.get("model", ""), facts.get("signature", DEFAULT_SIGNATURE)
    return WarmupRequest(_named(record), *about, kind=facts.get("kind", "predict"))


def _triton_request(record: Record) -> bytes:
    outputs = tuple(triton.RequestedOutput(**asked) for asked in record.facts.get("outputs", []))
    request = triton.Request(_named(record), outputs, not outputs, record.facts.get("id"))
    return triton.write_request(request)[0]


def _triton_response(record: Record) -> bytes:
    request = triton.Request({}, (), True, record.facts.get("id"))
    model = record.facts.get("model", "model")
    version = str(record.facts.get("version", 1))
    return triton.write_response(model, version, request, _named(record))[0]


_WRITERS: dict[Format, Callable[[Record], bytes]] = {
    Format.SAFETENSORS: lambda record: encode(record.value),
    Format.NPY: lambda record: write_npy(_unnamed(record)),
    Format.NPZ: lambda record: write_npz(_named(record)),
    Format.TORCH: lambda record: write_saved(record.value),
    Format.TENSOR_PROTO: lambda record: write_tensor_proto(_unnamed(record)),
    Format.TRITON_REQUEST: _triton_request,
    Format.TRITON_RESPONSE: _triton_response,
    Format.LIST_TEXT: lambda record: write_list_text(record.value),
}
