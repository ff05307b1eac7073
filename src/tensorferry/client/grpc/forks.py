"""Whether gRPC can be used in this process.

gRPC survives a fork only if no thread was inside it at that moment. Otherwise the child may hang,
past any deadline, so it is refused instead.
"""

import contextlib
import os
import warnings
from collections.abc import Iterator

from tensorferry.client.call import Call
from tensorferry.errors import Error

generation = 0
"""Goes up in each forked child. Channels of an earlier one belong to an ancestor."""

inside_grpc: set[object] = set()
"""Calls in flight. asyncio's poller thread, once started, is in here for good."""

direct_calls: set[Call] = set()
"""Calls in flight to a worker's socket. Each may enter gRPC at any moment, to renew its lease."""

_FORK_SUPPORT = "GRPC_ENABLE_FORK_SUPPORT"
_has_connected = _spoiled = _has_no_fork_handlers = False


@contextlib.contextmanager
def connecting(*, with_asyncio: bool) -> Iterator[None]:
    """Wraps the making of a channel. gRPC reads its settings when it makes its first."""
    global _has_connected, _has_no_fork_handlers
    check()
    is_first, _has_connected = not _has_connected, True
    if with_asyncio:
        inside_grpc.add("asyncio")
    if not (with_asyncio and is_first and _FORK_SUPPORT not in os.environ):
        yield
        return
    # gRPC's fork handlers crash some children of an asyncio caller, and none can call anyway.
    os.environ[_FORK_SUPPORT], _has_no_fork_handlers = "0", True
    try:
        yield
    finally:
        os.environ.pop(_FORK_SUPPORT, None)  # programs that we start must not inherit it


def check() -> None:
    if _spoiled:
        raise Error(
            "this process was forked while its parent was inside gRPC (a call was in flight, an "
            "AsyncClient had been used, or GRPC_ENABLE_FORK_SUPPORT is off), so a call here could "
            "hang. Fork before the first call (gunicorn: no --preload), or start workers afresh "
            '(DataLoader: multiprocessing_context="spawn")'
        )


def _survives_forks() -> bool:
    setting = os.environ.get(_FORK_SUPPORT, "1").lower()
    return not _has_no_fork_handlers and setting not in ("0", "false", "f", "no", "n")


def _before_fork() -> None:
    if "asyncio" in inside_grpc and _survives_forks():
        warnings.warn(
            "gRPC may crash a process that is forked during an AsyncClient's calls; set "
            'GRPC_ENABLE_FORK_SUPPORT=0, or use multiprocessing_context="spawn"',
            RuntimeWarning,
            stacklevel=1,
        )


def _in_child() -> None:
    global generation, _spoiled
    generation += 1
    is_busy = inside_grpc or any(not call.is_cancelled for call in direct_calls)
    _spoiled = _spoiled or bool(is_busy) or (_has_connected and not _survives_forks())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
