"""A call's arguments, checked and framed."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from tensorferry.client.grpc import envelope
from tensorferry.errors import EncodeError, InvalidInput, TooLarge, quoted
from tensorferry.wire.encoder import Message

_MAX_REQUEST_BYTES = 2**31 - 2**16  # protobuf's own limit, less room for the envelope


def message_of(value: Any) -> Message:
    message = Message(value)
    _check_size(message.data_size)
    return message


def request_of_message(model: str, version: str, message: Message, stamp: bytes) -> bytes:
    _check_size(message.size)
    return message.to_bytes(stamp + envelope.request_prefix(model, version, message.size))


def request_of_fields(model: str, version: str, fields: Mapping[str, bytes | str]) -> bytes:
    raw = {}
    for name, data in fields.items():
        if not isinstance(name, str) or not isinstance(data, bytes | bytearray | str):
            raise EncodeError(
                f"field {quoted(name)}: expected a str name with bytes or str, got "
                f"{type(data).__name__}; fields go as they are, so encode the value first"
            )
        raw[name] = data.encode() if isinstance(data, str) else data
    _check_size(sum(map(len, raw.values())))
    return envelope.request_of_fields(model, version, raw)


def output_options(outputs: Iterable[str] | None) -> dict[str, Any]:
    if outputs is None:
        return {}
    names = [outputs] if isinstance(outputs, str) else list(outputs)
    if not all(isinstance(name, str) for name in names):
        raise InvalidInput(f"expected outputs to be a list of names, got {quoted(names)}")
    return {"outputs": names}


def usable_device(device: torch.device | str | None) -> torch.device | None:
    """Checked before the call, so that no answer is computed only to be lost."""
    try:
        return None if device is None else torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InvalidInput(f"device {quoted(device)} cannot be used here: {error}") from None


def _check_size(size: int) -> None:
    if size > _MAX_REQUEST_BYTES:
        raise TooLarge(f"the request takes {size:,} bytes, and gRPC carries under 2 GiB; split it")
