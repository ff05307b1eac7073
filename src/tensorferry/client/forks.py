"""Whether gRPC can be used in this process.

gRPC survives a fork only if no thread was inside it at that moment. Otherwise the child may hang,
past any deadline, so it is refused instead.
"""

import os

from tensorferry.errors import Error

generation = 0
"""Goes up in each forked child. Channels of an earlier one belong to an ancestor."""

inside_grpc: set[object] = set()
"""Calls in flight. asyncio's poller thread, once started, is in here for good."""

_spoiled = False


def check() -> None:
    if _spoiled:
        raise Error(
            "this process was forked while its parent was inside gRPC (a call was in flight, or "
            "an AsyncClient had been used), so a call here could hang. Fork before the first "
            "call (gunicorn: no --preload), or start workers afresh (DataLoader: "
            'multiprocessing_context="spawn")'
        )


def _in_child() -> None:
    global generation, _spoiled
    generation += 1
    _spoiled = _spoiled or bool(inside_grpc)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
