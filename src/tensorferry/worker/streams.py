"""Steps the generators of a worker's streams: one to its end, or several in turn."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Generator
from typing import Any

from tensorferry.errors import Unavailable, listed
from tensorferry.protocol import calls
from tensorferry.protocol.calls import Response
from tensorferry.protocol.ids import HEADER as ID_HEADER
from tensorferry.runner.core import Runner
from tensorferry.runner.request import Request, Values
from tensorferry.runner.turns import Turn, Turns
from tensorferry.wire.encoder import Message
from tensorferry.worker import log
from tensorferry.worker.exchange import Exchange
from tensorferry.worker.jobs import Job

# Looking for obstacles takes time, so after this many in a row only each 16th stream is tried.
_OBSTACLES_IN_A_ROW = 3
_TRIED_EVERY = 16
_TURN_PER_CHECK = 10  # a turn lasts this many times as long as the look, or for one value


def send_next(request: Request, values: Values, send: Callable[[Message], object]) -> bool:
    """Send one value. Returns False instead if the stream is over, and closes its generator."""
    value = None
    if request.has_left and request.has_left():
        request.abandon()
    if request.error is None and not request.abandoned:
        with request.during("forward"):
            value = next(values, None)
    if value is not None:
        with request.during("encode"):
            send(value)
            return True
    with request.during("forward"):
        values.close()
    return False


class Stream:
    """`end` sends the final response. `context` is TorchServe's, as the batch has left it."""

    turn: Turn | None = None  # from its first step, unless it runs alone
    before_end: Callable[[Request], object] | None = None  # which may still fail it

    def __init__(
        self, job: Job, exchange: Exchange, context: Any, end: Callable[[], object]
    ) -> None:
        self.job = job
        self.request = exchange.request
        self._exchange = exchange
        self._values = exchange.request.output
        self._context = context
        self._ids = dict(context.request_ids)
        self._processors = list(context.request_processor)
        self._processor = self._processors[self.request.index]
        self._end = end

    def step(self) -> bool:
        """Whether it is still open."""
        self.job.flush()  # the replies so far must not wait for this step
        context = self._context
        context.request_ids = context.metrics.request_ids = self._ids
        context.request_processor = self._processors
        values = self._values
        if isinstance(values, Generator) and send_next(self.request, values, self._send):
            return True
        if self.before_end:
            self.before_end(self.request)
        try:
            self._end()
        except Exception as cause:  # such as a header that cannot be sent
            log.write("the handler's reply could not be sent", cause)
            self.job.send(calls.from_handler("Prediction failed", 503))
        return False

    def run_to_its_end(self) -> None:
        self.job.wait_for_reader()
        while self.step():
            self.job.wait_for_reader()

    def _send(self, value: Message) -> None:
        exchange = self._exchange
        body = self.job.place(exchange.streamed(value), is_final=False)
        if headers := exchange.reply_headers:
            given = self._processor.get_response_headers()
            own = {str(name).lower(): str(text) for name, text in given.items()}
            headers = {ID_HEADER: self.job.id, **own, **headers}
        self.job.send_value(Response(body, headers=headers, is_final=False))


class Streams:
    """A stream stays live until something else has to run, so a lone one costs nothing more.

    `wait` is called while the worker can do nothing but wait for its streams' readers.
    """

    def __init__(self, runner: Runner, wait: Callable[[], object]) -> None:
        self._runner = runner
        self._wait = wait
        self._turns = Turns(runner.state, runner.handler.device)
        self._most = 1 if runner.keeps_state else runner.settings.streams
        self._new: collections.deque[Stream] = collections.deque()
        self._aside: collections.deque[Stream] = collections.deque()  # the next to step is first
        self._live: Stream | None = None
        self._obstacles = 0  # in a row
        self._has_warned = False
        self._is_rewound = False  # the handler is as it was, and what is written now gets undone
        self._has_run = False  # a hook, since the handler was last seen to be unchanged
        self.knows_handler = runner.yields and self._most > 1  # no other call has run since
        self._turn_seconds = 0.0
        self._turn_ends_at = 0.0
        self.count = 0  # of those that are open
        self.has_just_begun = False  # one has had its first step, and has stayed open
        if self.knows_handler:
            self._turns.take_handler_as_it_is()

    def add(self, stream: Stream) -> None:
        stream.job.is_stream = True
        self._new.append(stream)
        self.count += 1

    def make_way(self) -> None:
        """Call before any other call's hooks run."""
        if (stream := self._live) is None:
            return
        if not self._ran_alone():
            assert stream.turn
            stream.turn.swap()
            self._aside.append(stream)
            self._live = None

    def make_room(self, batch_size: int) -> None:
        """Call after a batch. Begins its streams, and returns once one more could be open."""
        if batch_size > len(self._new):
            self._has_run = True
            self.knows_handler = False
        self._protect()
        while self._new or self.count >= self._most:
            if self._new and self.count - len(self._new) < self._most:
                self._begin_next()
            elif not self.step():
                self._wait()

    def step(self) -> bool:
        """Give the next stream a turn. Returns False if each waits for its reader."""
        may_go_on = self._live is not None and not self._live.job.is_paused()
        stream = next((each for each in self._aside if not each.job.is_paused()), None)
        if stream is None and not may_go_on:
            return False
        if stream and not (may_go_on and time.monotonic() < self._turn_ends_at):
            self.make_way()
            if stream not in self._aside:  # it has had to end meanwhile
                return True
            assert stream.turn
            self._aside.remove(stream)
            stream.turn.swap()
            self._live = stream
            self._turn_ends_at = time.monotonic() + self._turn_seconds
        self._step_live()
        return True

    def _begin_next(self) -> None:
        self.make_way()
        stream = self._live = self._new.popleft()
        if self._most == 1 or not self._is_worth_trying():
            stream.run_to_its_end()
            self._note_end()
            return
        if not self._aside and not self.knows_handler:
            self._turns.take_handler_as_it_is()
            self.knows_handler = True
        stream.turn = self._turns.begin()
        if self._step_live() and not self._ran_alone():
            stream.before_end = self._check_for_late_write
            self._obstacles = 0
            self.has_just_begun = True

    def _is_worth_trying(self) -> bool:
        if self._obstacles < _OBSTACLES_IN_A_ROW or self._obstacles % _TRIED_EVERY == 0:
            return True
        self._obstacles += 1
        return False

    def _step_live(self) -> bool:
        assert self._live
        self._has_run = True
        is_open = self._live.step()
        if not is_open:
            self._note_end()
        return is_open

    def _ran_alone(self) -> bool:
        """Run the live stream to its end, if it cannot be put aside."""
        stream = self._live
        assert stream
        assert stream.turn
        if (obstacle := stream.turn.obstacle()) is None:
            if not (changes := self._changes()):
                return False
            obstacle = f"it writes to {listed(changes, 3)}, which other calls use too"
            if self._aside:  # they came first
                stream.turn.swap()
                self._live = None
                self._protect()
                stream.turn.swap()
        self._obstacles += 1
        if not self._has_warned:
            self._has_warned = True
            self._runner.events.warn(f"a stream has its worker to itself, as {obstacle}")
        stream.run_to_its_end()
        self._note_end()
        return True

    def _check_for_late_write(self, request: Request) -> None:
        """A first step does not show such a write, so no later stream can be trusted either."""
        self._has_run = True
        if not (changes := self._changes()):
            return
        written = listed(changes, 3)
        if self._most > 1:
            self._most = 1
            self._runner.events.warn(
                f"each stream now has its worker to itself, as one has written to {written} after "
                "its first value"
            )
        if self._is_rewound and request.error is None and not request.abandoned:
            text = f"its write to {written} is undone, as another call changed the handler first"
            request.fail(Unavailable(text))

    def _changes(self) -> list[str]:
        if not self._has_run:
            return []
        started = time.thread_time()
        changes = self._turns.changes()
        self._turn_seconds = (time.thread_time() - started) * _TURN_PER_CHECK
        self._has_run = bool(changes)
        self.knows_handler &= not changes
        return changes

    def _note_end(self) -> None:
        self._has_run = True
        self._live = None
        self.count -= 1
        self._protect()

    def _protect(self) -> None:
        """If a call has changed the handler, those aside end first, on it as it was."""
        if not self._aside or not (changes := self._changes()):
            return
        was_rewound, self._is_rewound = self._is_rewound, True
        with self._turns.as_it_was() as is_restored:
            if not is_restored:
                text = f"another call has changed {listed(changes, 3)} in the middle of this stream"
                for stream in self._aside:
                    if stream.request.error is None:
                        stream.request.fail(Unavailable(text))
            while self._aside or self._live:
                if not self.step():
                    self._wait()
        self._is_rewound = was_rewound
        self._has_run = True
