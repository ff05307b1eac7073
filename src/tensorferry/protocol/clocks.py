"""Time on the wire: a caller's deadline going in, and the handler's timing coming back.

Both change with every call, so they travel beside the message, whose header then stays cacheable.
"""

import struct

STAMP_FIELD = "deadline"
CLOCK_ID_BYTES = 10  # which makes the framed field a multiple of 8 bytes long
STAMP = struct.Struct(f"<{CLOCK_ID_BYTES}sdd")  # a clock's id; by that clock, now and the deadline

STAGES = ("decode", "forward", "encode")
TIMING = struct.Struct(f"<16s{len(STAGES)}d")  # the request's `timing` tag; each stage's seconds
