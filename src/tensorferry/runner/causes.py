"""Turns an exception into the message that a caller gets, with advice for common causes."""

from __future__ import annotations

import re

import torch

from tensorferry.errors import Error

_INCLUDE_OPERATOR = (
    "The operator {} is not part of torch. Import the module that registers it, or call "
    "torch.ops.load_library, at the top of a handler's file. Then pack with --handler, and with "
    "--extra-file for that module or library"
)
_ADVICE = {
    r"Unknown builtin op: (\w+::\w+)": _INCLUDE_OPERATOR,
    r"failed to resolve torch\.ops\.(\w+)\.(\w+)": _INCLUDE_OPERATOR,
    r"deserializing node Node\(target='torch\.ops\.(?!aten\.)(\w+)\.(\w+)": _INCLUDE_OPERATOR,
    r"'_OpNamespace' '(\w+)' object has no attribute '(\w+)'": _INCLUDE_OPERATOR,
    r"Could not find schema for (\w+::\w+)": _INCLUDE_OPERATOR,
    r"(\S{1,100})\(-?\d+\) is not a registered function/op": (
        "The operator {} is not part of ONNX Runtime. Create the session in a handler's load, with "
        "register_custom_ops_library, and pack that library with --extra-file"
    ),
    r"does not require grad|Inference tensors cannot be saved|requires_grad=True on inference": (
        "Requests run without autograd. If the model needs a gradient, pack its class and weights "
        "with the setting gradients: true"
    ),
    r"AttributeError: '(?:tuple|dict)' object has no attribute": (
        "A named tuple or a dataclass arrives as a plain tuple or dict, unless the parameter is "
        "annotated with its class"
    ),
}
_SEARCHED_CHARS = 20_000  # an error message may quote a whole request
_OUT_OF_MEMORY = re.compile(r"can't allocate memory|out of memory|[Ff]ailed to allocate|bad_alloc")
_ABOUT_SIZES = re.compile(
    r"(\b|_)(size|dim|rank|axis)|shape|channel|\b\d-?D\b|length|unpack", re.IGNORECASE
)


def summary(cause: BaseException) -> str:
    """The exception's message and any advice, without a traceback."""
    text = _text(cause)
    if isinstance(cause, Error):
        return text
    if is_out_of_memory(cause):
        return f"out of memory; send less in one request. {text}"
    advice = advice_for(cause)
    return f"{advice}. {text}" if advice else text


def advice_for(cause: BaseException) -> str | None:
    # A library may wrap the informative exception in a vague one, so search both.
    text = "\n".join(_text(part)[:_SEARCHED_CHARS] for part in (cause, cause.__cause__) if part)
    for pattern, advice in _ADVICE.items():
        if found := re.search(pattern, text):
            return advice.format("::".join(found.groups()))
    return None


def is_out_of_memory(cause: BaseException) -> bool:
    is_named = isinstance(cause, (torch.cuda.OutOfMemoryError, MemoryError))
    return is_named or (isinstance(cause, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(cause))))


def is_about_sizes(cause: BaseException) -> bool:
    """Whether the exception looks like torch, or the model's own check, rejecting a shape."""
    kinds = (RuntimeError, ValueError, IndexError, AssertionError, torch.jit.Error)
    is_refusal = isinstance(cause, kinds) and not is_out_of_memory(cause)
    return is_refusal and bool(_ABOUT_SIZES.search(_text(cause)))


def _text(cause: BaseException) -> str:
    try:
        text = str(cause).strip().encode(errors="backslashreplace").decode()
    except Exception:
        text = "(its text cannot be shown)"
    if isinstance(cause, Error):
        return text
    if "Traceback of TorchScript" in text:  # the real cause follows the last marked source line
        lines = text.rpartition("<--- HERE")[2].splitlines()
        start = next((i for i, line in enumerate(lines) if line[:1].isalpha()), 0)
        return "\n".join(lines[start:])
    return f"{type(cause).__name__}: {text}" if text else type(cause).__name__
