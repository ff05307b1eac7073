"""The binary layouts of a request's deadline and of a reply's timing.

Both change with every call, so they travel beside the message, whose header then stays cacheable.
"""

import os
import platform
import struct
import zlib

STAMP_FIELD = "deadline"
CLOCK_ID_BYTES = 10  # which makes the framed field a multiple of 8 bytes long
STAMP = struct.Struct(f"<{CLOCK_ID_BYTES}sdd")  # a clock's id, the send time, the deadline
THIS_HOST = struct.pack("<I", zlib.crc32(os.fsencode(platform.node())))  # starts a clock's id

STAGES = ("decode", "forward", "encode")
# The request's `timing_tag`, each stage's seconds, the seconds queued, and the batch's size.
TIMING = struct.Struct(f"<16s{len(STAGES)}ddQ")

# The upper bounds of the metrics' histograms, in seconds. One more bucket has no bound.
BUCKETS = tuple(float(f"{digit}e{power}") for power in range(-4, 2) for digit in (1, 2, 5))[2:]


def new_clock_id() -> bytes:
    return THIS_HOST + os.urandom(CLOCK_ID_BYTES - len(THIS_HOST))
