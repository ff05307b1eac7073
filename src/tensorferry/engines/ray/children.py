"""Ends a handler's forked children with their replica.

They have copies of its sockets, so while one lives, neither the fronts nor Ray see the replica die.
"""

from __future__ import annotations

import os
import threading


def end_with_this_process() -> None:
    """Not by PR_SET_PDEATHSIG, which would end a child with the thread that forked it."""
    read_end, write_end = os.pipe()
    lifeline = os.fdopen(write_end, "wb", 0)  # a grandchild can safely close this again

    def watch() -> None:
        os.read(read_end, 1)
        os._exit(1)

    def in_child() -> None:
        lifeline.close()
        threading.Thread(target=watch, daemon=True).start()

    os.register_at_fork(after_in_child=in_child)
