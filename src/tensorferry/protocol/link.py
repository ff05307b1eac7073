"""What the native server's front and one of its workers tell each other. No caller sees this.

Messages cross a Unix socket as `marshal` data. A body is either bytes, or the `Place` of a large
one in shared memory. The two also share one page, for what must not wait for a message.
"""

from __future__ import annotations

import marshal
import struct
from collections.abc import Mapping
from typing import Any

LENGTH_BYTES = 8  # before each message
Place = tuple[int, int, str, int]  # a segment's reference, and the body's size
# When each hook began and ended, by time.monotonic, and whether it raised.
Steps = Mapping[str, tuple[float, float, bool]]
Details = tuple[str, list[str], Steps]  # a failure's text and traceback, and the call's steps

# To a worker.
LOAD = "load"
BATCHES = "batches"
RELEASE = "release"  # the front no longer needs these segments of the worker's
THREADS = "threads"
ANSWER = "answer"  # to its CALL
# To the front.
READY = "ready"
LOAD_FAILED = "load failed"
RESPONSES = "responses"
CALL = "call"  # to another model

# The page. Its first byte counts the batches that the worker has begun, and its
# second says whether the worker is held up by a slow reader. Each call that the worker has then has
# a byte, its slot, for its caller's state.
BEGUN = 0
HELD_UP = 1
FIRST_SLOT = 2
MAX_STREAMS = 256  # in one worker
MAX_AHEAD = 16  # calls that a worker gets with a batch, to run one by one after it
WAITING, PAUSED, LEFT = range(3)

# The zygote's socket.
FORK = struct.Struct("<Q")  # a worker's id. Its socket, page and output come with it
CHILD = struct.Struct("<Q?q")  # a worker's id, whether it has ended, and its pid or exit code
# In place of a worker's id, these ask the zygote to answer once it has imported what workers need.
IMPORT_USUAL = 0
IMPORT_EXPORT = 1  # also what a .pt2 needs


def pack(*message: Any) -> bytes:
    data = marshal.dumps(message)
    return len(data).to_bytes(LENGTH_BYTES, "little") + data


class Unpacker:
    """Cuts what arrives on the socket into messages."""

    def __init__(self) -> None:
        self._unread = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        unread = self._unread
        if not unread and len(data) - LENGTH_BYTES == int.from_bytes(data[:LENGTH_BYTES], "little"):
            return [marshal.loads(data[LENGTH_BYTES:])]  # the usual case
        unread += data
        messages = []
        while len(unread) >= LENGTH_BYTES:
            end = LENGTH_BYTES + int.from_bytes(unread[:LENGTH_BYTES], "little")
            if len(unread) < end:
                break
            messages.append(marshal.loads(unread[LENGTH_BYTES:end]))
            del unread[:end]
        return messages
