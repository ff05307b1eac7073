"""Runs the examples in several orders, to see whether an answer depends on earlier calls."""

from __future__ import annotations

import contextlib
import itertools
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from tensorferry.errors import Error
from tensorferry.runner.batching.agreement import agree, comparable
from tensorferry.runner.core import Runner
from tensorferry.runner.request import Request
from tensorferry.runner.sessions.session import Session
from tensorferry.runner.startup.examples import other_request, run_example
from tensorferry.runner.state.reach import Place, Reach
from tensorferry.runner.state.snapshot import State, random_state
from tensorferry.wire import trees
from tensorferry.wire.decoder import decode

_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.BitGenerator)
_MAX_EXAMPLES = 3
# Some state shows late, as when a model acts on every tenth call.
_LONG_RUN_CALLS = 24
_LONG_RUN_S = 3.0
_DRIFT_CALLS = 4  # the fewest equal requests whose answers can show a drift

Answer = dict[trees.Path, Any]  # a reply's leaves
Run = list[tuple[bytes, Answer]]  # each request of a sequence, with its answer

_FAILED: Answer = {("failed",): True}


class _Unheard:
    """A trial that fails is nothing for the log."""

    def failed(self, request: Request, cause: BaseException) -> None:
        pass

    def warn(self, text: str) -> None:
        pass

    def device_failed(self) -> None:
        pass


class Probe:
    """Each call gets the same random numbers, so a model that only draws those keeps no state."""

    def __init__(self, runner: Runner, loaded: State, reach: Reach) -> None:
        self._runner = runner
        self._loaded = loaded
        own = (place for place in reach.places.values() if is_generator(place))
        pythons = Place("random", random.random.__self__)  # type: ignore[attr-defined]
        self._seeds = [random_state(runner.handler.device), State([*own, pythons])]
        examples = list(runner.examples.values())[:_MAX_EXAMPLES]
        self.requests = list(dict.fromkeys([*examples, other_request(runner)]))
        self.runs: list[Run] = []
        self._noise: set[trees.Path] = set()  # leaves that differ anyway, as the time does
        self._drifts = False

    def answer(self, message: bytes, session: Session | None = None) -> Answer:
        for seeds in self._seeds:
            seeds.restore()
        with contextlib.suppress(Error):  # a made-up request may be invalid
            reply = run_example(
                self._runner, "a trial", message, session=session, events=_Unheard()
            )
            return comparable(reply and decode(reply.to_bytes()))
        return _FAILED

    def run(self, requests: Sequence[bytes]) -> None:
        """Start from the model as it was loaded, if that is possible."""
        self._loaded.restore()
        self.runs.append([(message, self.answer(message)) for message in requests])

    def go_on(self) -> None:
        """Extend the latest run, until an answer differs. The first example may be all zeros."""
        valid = [message for message, answer in self.runs[-1] if answer is not _FAILED]
        message = next((m for m in reversed(self.requests) if m in valid), self.requests[0])
        give_up_at = time.monotonic() + _LONG_RUN_S
        for _ in range(_LONG_RUN_CALLS):
            if self.finds_state() or time.monotonic() > give_up_at:
                return
            self.runs[-1].append((message, self.answer(message)))

    def finds_state(self) -> bool:
        calls = itertools.chain.from_iterable(self.runs)
        return self._drifts or not self._noise.issuperset(_varying(calls))

    def finds_state_in_code(self, load_code: Callable[[], None]) -> bool:
        """Whether compiled code remembers something that `load_code` resets."""

        def one_round() -> Run:
            self.run(self.requests)  # which resets all else
            return self.runs.pop()

        give_up_at = time.monotonic() + _LONG_RUN_S
        rounds = [one_round(), one_round()]
        while len(rounds) < _LONG_RUN_CALLS and time.monotonic() < give_up_at:
            rounds.append(one_round())

        def afresh() -> list[Run]:
            load_code()
            return [one_round() for _ in rounds]

        if not _varying_between(rounds):
            return False
        first = afresh()
        noise = set().union(*map(_varying_between, zip(first, afresh())))
        return bool(_varying_between(first) - noise)

    def repeat(self, after_each: Callable[[], object]) -> bool:
        """Make the same runs again. Returns whether they differ, and from now on ignores where."""
        for run in self.runs:
            self._loaded.restore()
            again = []
            for message, answer in run:
                again.append((message, self.answer(message)))
                self._noise.update(_differences(answer, again[-1][1]))
                after_each()
            self._drifts |= _drifts(run, again)
        return bool(self._noise)

    def holds_in_sessions(self) -> bool:
        """Whether the runs give the same answers as sessions that take turns."""
        states = [b""] * len(self.runs)
        for calls in itertools.zip_longest(*self.runs):
            for index, (message, expected) in ((i, c) for i, c in enumerate(calls) if c):
                session = Session(states[index])
                if self._differs(expected, answer := self.answer(message, session)):
                    return False
                if answer is not _FAILED:
                    states[index] = session.sealed()
        return True

    def _differs(self, one: Answer, other: Answer) -> bool:
        return one is not other and not self._noise.issuperset(_differences(one, other))


def is_generator(place: Place) -> bool:
    return isinstance(place.holder, _GENERATORS)


def _varying(calls: Iterable[tuple[bytes, Answer]]) -> Iterator[trees.Path]:
    """The leaves in which the answers to one request differ."""
    firsts: dict[bytes, Answer] = {}
    for message, answer in calls:
        if (first := firsts.setdefault(message, answer)) is not answer:
            yield from _differences(first, answer)


def _varying_between(runs: Sequence[Run]) -> set[trees.Path]:
    """The leaves that are not exactly the same in these runs of the same requests."""
    pairs = (pair for run in runs[1:] for pair in zip(runs[0], run))
    return {path for (_, one), (_, other) in pairs for path in _differences(one, other, exact=True)}


def _drifts(run: Run, again: Run) -> bool:
    """Whether the run's last request moves a leaf at each call, and in both runs alike.

    A slow average does that, in steps as small as rounding errors.
    """
    last = list(itertools.takewhile(lambda call: call[0] == run[-1][0], reversed(run)))
    count = min(len(last), 2 * _DRIFT_CALLS)
    if count < _DRIFT_CALLS:
        return False
    steps = (_varying_between([[one], [other]]) for one, other in zip(last, last[1:count]))
    return bool(set.intersection(*steps) - _varying_between([run[-count:], again[-count:]]))


def _differences(one: Answer, other: Answer, *, exact: bool = False) -> Iterator[trees.Path]:
    for path in one.keys() | other.keys():
        if path not in one or path not in other or not agree(one[path], other[path], exact=exact):
            yield path
