"""The replies of handlers that are not ours."""

from tensorferry.errors import DecodeError
from tensorferry.protocol.replies import Reply, read_reply
from tensorferry.wire.lookalikes import looks_like_tensor_proto


def read_any_reply(reply: memoryview, limit: int) -> Reply:
    """Ours, or the TensorProto of a handler that uses `tf.io.serialize_tensor`."""
    try:
        return read_reply(reply, limit)
    except DecodeError:
        if not looks_like_tensor_proto(reply):
            raise
    from tensorferry.interop.tensorflow.tensor_proto import read_tensor_proto  # it imports torch

    return Reply(len(reply), read_tensor_proto(reply, limit))
