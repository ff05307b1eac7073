"""Whether gRPC can be used in this process.

gRPC survives a fork only if no thread was inside it at that moment. Otherwise a call in the child
may hang past any deadline, so the call raises an error instead.
"""

import os
import warnings

import grpc

from tensorferry.errors import Error

generation = 0
"""Goes up in each forked child. Channels of an earlier one belong to an ancestor."""

inside_grpc: set[object] = set()
"""Calls in flight. asyncio's poller thread, once started, is never removed."""

_has_connected = _is_unusable = _may_abort = False
_idle_channels: dict[int, grpc.Channel] = {}  # by generation


def before_connecting(*, with_asyncio: bool) -> None:
    global _has_connected, _may_abort
    check()
    if with_asyncio:
        # With its default poller, gRPC aborts some children that are forked during asyncio calls.
        if not _has_connected:
            os.environ.setdefault("GRPC_POLL_STRATEGY", "poll")
        _may_abort = os.environ.get("GRPC_POLL_STRATEGY") != "poll"
        inside_grpc.add("asyncio")
    elif generation not in _idle_channels and _survives_forks():
        # When its last channel closes, gRPC shuts down in the background, and a child that is
        # forked meanwhile hangs. This channel prevents the shutdown. It never connects.
        _idle_channels[generation] = grpc.insecure_channel("localhost:0")
    _has_connected = True


def check() -> None:
    if _is_unusable:
        raise Error(
            "this process was forked while its parent was inside gRPC (a call was in flight, an "
            "AsyncClient had been used, or GRPC_ENABLE_FORK_SUPPORT is off), so a call here could "
            "hang. Fork before the first call (gunicorn: no --preload), or start workers afresh "
            '(DataLoader: multiprocessing_context="spawn")'
        )


def _survives_forks() -> bool:
    setting = os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "1").lower()
    return setting not in ("0", "false", "f", "no", "n")


def _before_fork() -> None:
    if _may_abort and _survives_forks():
        warnings.warn(
            "gRPC may abort a process that is forked during an AsyncClient's calls; set "
            'GRPC_POLL_STRATEGY=poll, or use multiprocessing_context="spawn"',
            RuntimeWarning,
            stacklevel=1,
        )


def _in_child() -> None:
    global generation, _is_unusable
    generation += 1
    _is_unusable = _is_unusable or bool(inside_grpc) or (_has_connected and not _survives_forks())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
