"""A small call's time while another process moves 64 MiB tensors to another model."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import sys
import time
from collections.abc import Iterator
from multiprocessing.synchronize import Event

import tensorferry
from benchmarks.page import figure, table
from benchmarks.peers import callers, measure, targets
from benchmarks.peers import lineup as rows
from benchmarks.peers.lineup import Lineup
from benchmarks.peers.measure import Connect
from benchmarks.peers.plan import Plan
from benchmarks.timing import Times

_INTERVAL_S = 0.005
_OURS = rows.ONE_HOST, rows.TCP, rows.GRPC


def section(lineup: Lineup, plan: Plan) -> bool:
    lines = []
    aims = []
    count = plan.either(1000, 200)

    def add(title: str, small: Connect, moved: contextlib.AbstractContextManager[object]) -> Times:
        with moved:
            taken = _paced(small, count)
        times = Times.of(taken)
        lines.append([title, *map(figure, (*times, max(taken) * 1e3))])
        return times

    both = lineup.ramp, f"large={lineup.ramp}"
    with tensorferry.serve(*both, engine="native") as server:
        connect = functools.partial(callers.ours_at, server.address, server.key_file)
        small = functools.partial(connect, rows.CLIENT_OPTIONS[rows.TCP], "ramp")
        measure.warm_up(small, 500)
        add("Nothing", small, contextlib.nullcontext())
        for name in _OURS:
            large = functools.partial(connect, rows.CLIENT_OPTIONS[name], "large")
            aims.append(targets.of_neighbour(name, add(name, small, _moving(large)).p99))
    # Triton has one model for replies, and another for echoes.
    triton = lineup.contenders([rows.TRITON_GRPC])[rows.TRITON_GRPC]
    add(rows.TRITON_GRPC, triton, _moving(triton))
    header = ["What moves the large tensors", "Median ms", "p99", "Slowest"]
    return plan.publish("neighbour", table(header, lines), aims)


def _paced(connect: Connect, count: int) -> list[float]:
    """A call that has to wait for the one before it is timed from when it was due.

    A stall would otherwise count once, however many calls it held up.
    """
    taken = []
    with measure.checked_calls({"The small caller": connect}, ("reply", "1 KB")) as calls:
        [call] = calls.values()
        first = time.perf_counter()
        for number in range(count):
            start = first + number * _INTERVAL_S
            if (early := start - time.perf_counter()) > 0:
                time.sleep(early)
                start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
    return taken


@contextlib.contextmanager
def _moving(connect: Connect) -> Iterator[None]:
    """In a process of its own, so that the two callers share no interpreter lock."""
    context = multiprocessing.get_context("spawn")
    has_begun = context.Event()
    should_end = context.Event()
    mover = context.Process(target=_move, args=(connect, has_begun, should_end), daemon=True)
    mover.start()
    try:
        while mover.is_alive() and not has_begun.wait(0.1):
            pass
        yield
    finally:
        should_end.set()
        mover.join()
    if mover.exitcode:
        sys.exit("the caller with large tensors has failed")


def _move(connect: Connect, has_begun: Event, should_end: Event) -> None:
    with measure.checked_calls({"The large caller": connect}, ("echo", "64 MiB")) as calls:
        [call] = calls.values()
        has_begun.set()
        while not should_end.is_set():
            call()
