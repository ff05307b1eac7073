"""Reads a reply from a handler that may not be a TensorHandler."""

from typing import Any

from tensorferry.errors import DecodeError
from tensorferry.packages import is_installed
from tensorferry.protocol.replies import Reply, read_reply
from tensorferry.wire.dtypes import dtype_name, to_numpy
from tensorferry.wire.lookalikes import looks_like_tensor_proto
from tensorferry.wire.memory import as_octets
from tensorferry.wire.tensors import Arrays, is_tensor


def read_any_reply(
    reply: memoryview, limit: int, arrays: Arrays = "torch", *, borrow: bool = False
) -> Reply:
    """Read a message, or the TensorProto of a handler that uses `tf.io.serialize_tensor`."""
    try:
        return read_reply(reply, limit, arrays, borrow=borrow)
    except DecodeError:
        if not looks_like_tensor_proto(reply):
            raise
    if not is_installed("torch"):
        raise DecodeError("it is a TensorFlow TensorProto, and reading one needs torch")
    from tensorferry.interop.tensor_proto import read_tensor_proto  # it imports torch

    value = read_tensor_proto(reply, limit)
    return Reply(
        len(reply), _as_ndarray(value) if arrays == "numpy" and is_tensor(value) else value
    )


def _as_ndarray(tensor: Any) -> Any:
    """Converts through the raw bytes, as `Tensor.numpy` refuses bfloat16 and float8."""
    return as_octets(tensor).numpy().view(to_numpy(dtype_name(tensor.dtype))).reshape(tensor.shape)
