"""A call's arguments, checked before anything is sent."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Union, cast

from tensorferry.errors import EncodeError, InvalidInput, quoted
from tensorferry.protocol.service import JSON_FIELD
from tensorferry.wire.tensors import Arrays, map_tensors

if TYPE_CHECKING:
    import torch

Device = Union["torch.device", str, None]
Fields = Mapping[str, Union[bytes, str, dict[str, Any], list[Any]]]


class Json(bytes):
    """A field that the handler is to get parsed."""


class JsonFile(Json):
    """Where the server cannot parse it, it is sent like any other file."""


class _Unset:
    def __repr__(self) -> str:
        return "..."


UNSET: Any = _Unset()


def check_one_of(value: Any, outputs: object, fields: Fields | None) -> None:
    if (fields is None) == (value is UNSET) or (fields is not None and outputs is not None):
        raise TypeError("predict takes either a value (and outputs=), or fields=")


def check_raw(raw: object, device: Device) -> None:
    if not isinstance(raw, bool):
        raise TypeError(f"expected raw to be True or False, got {quoted(raw)}")
    if device is not None:
        raise TypeError("raw=True gives bytes, so it takes no device=")


def raw_fields(fields: Fields) -> dict[str, bytes]:
    raw = {name: _raw_field(name, data) for name, data in fields.items()}
    if names := [name for name, data in raw.items() if isinstance(data, Json)]:
        raw[JSON_FIELD] = json.dumps(names).encode()
    return raw


def _raw_field(name: object, data: Any) -> bytes:
    if not isinstance(name, str) or not isinstance(data, (bytes, bytearray, str, dict, list)):
        raise EncodeError(
            f"field {quoted(name)}: expected a str name with bytes, str, a dict or a list, got "
            f"{type(data).__name__}; fields go as they are, so encode the value first"
        )
    if isinstance(data, (dict, list)):
        try:
            return Json(json.dumps(data).encode())
        except (TypeError, ValueError, RecursionError) as error:
            raise EncodeError(f"field {quoted(name)} is sent as JSON: {error}") from None
    return data.encode() if isinstance(data, str) else cast(bytes, data)


def output_options(outputs: Iterable[str] | None) -> dict[str, Any]:
    if outputs is None:
        return {}
    names = [outputs] if isinstance(outputs, str) else list(outputs)
    if not all(isinstance(name, str) for name in names):
        raise InvalidInput(f"expected outputs to be a list of names, got {quoted(names)}")
    return {"outputs": names}


def usable_device(device: Device, arrays: Arrays = "torch") -> torch.device | None:
    """Checked before the call, so that the model does not run for a result that cannot be moved."""
    if device is None:
        return None
    if arrays == "numpy":
        if str(device) == "cpu":
            return None
        raise InvalidInput(
            f"device {quoted(str(device))} cannot be used here, as this client gives NumPy "
            'arrays; it needs torch and arrays="torch"'
        )
    import torch

    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InvalidInput(f"device {quoted(device)} cannot be used here: {error}") from None


def moved(value: Any, device: torch.device | None) -> Any:
    return value if device is None else map_tensors(value, lambda tensor: tensor.to(device))
