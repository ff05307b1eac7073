"""The soak's two replicas, and what is done to them."""

from __future__ import annotations

import contextlib
import itertools
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

import tensorferry
from benchmarks import running
from benchmarks.archiver import archive

# The first replica's front and one worker of STEADY live throughout, so that a leak adds up.
STEADY = "steady"
CHANGING = "changing"  # it is deployed, rolled back and scaled

_HANDLER = Path(__file__).parents[1] / "handlers" / "soak.py"
_CONFIG = "batchSize: 4\nresponseTimeout: 4\n"
_SETTINGS = {"grpc_inference_max_connection_age_ms": 5000}
_WORKERS = 2
_PAUSE_S = 1
_PATIENCE_S = 60


class Fleet:
    """The replicas share a key. `done` is set when the callers have finished."""

    def __init__(self, folder: Path, done: threading.Event) -> None:
        config = folder / "config.yaml"
        config.write_text(_CONFIG)
        self._steady = archive(folder, STEADY, _HANDLER, config_file=config)
        self._changing = {
            version: archive(folder, CHANGING, _HANDLER, version, config_file=config)
            for version in ("1.0", "2.0")
        }
        self._default, self._other = self._changing
        self._done = done
        self._killing_until = -math.inf
        self.key = secrets.token_urlsafe()
        self._first = self._start(None)
        self._second = self._start(None)
        self.addresses = [self._first.address, self._second.address]
        self.http_address = self._first.http_address
        self._survivor = running.workers(self._first, STEADY)[0]
        self._places = itertools.cycle(itertools.product((STEADY, CHANGING), (True, False)))
        self.watched = {
            "The callers": psutil.Process(),
            "A front": running.front(self._first),
            "A worker": self._survivor,
        }

    def has_killed_since(self, moment: float) -> bool:
        """Only a kill excuses a failed call. `moment` is by time.monotonic."""
        return moment <= self._killing_until

    def count_processes(self) -> int:
        return len(running.processes(self._first))

    def close(self) -> None:
        self._first.stop()
        self._second.stop()

    # The faults. Each returns once the servers have recovered.

    def kill_worker(self) -> None:
        with self._victim() as worker, self._killing():
            worker.kill()
            self._wait_until(lambda: not worker.is_running(), "a killed worker is still there")

    def freeze_worker(self) -> None:
        """The front has to kill it, once a call has run past responseTimeout."""
        with self._victim() as worker, self._killing(), _suspended(worker):
            self._wait_until(
                lambda: self._done.is_set() or not worker.is_running(),
                "a frozen worker is still there",
            )

    def pause_worker(self) -> None:
        with self._victim() as worker, _suspended(worker):
            time.sleep(_PAUSE_S)

    def pause_front(self) -> None:
        with _suspended(running.front(self._first)):
            time.sleep(_PAUSE_S)

    def deploy(self) -> None:
        self._first.deploy(self._changing[self._other])
        self._first.remove(CHANGING, self._default)
        self._default, self._other = self._other, self._default

    def roll_back(self) -> None:
        self._first.deploy(self._changing[self._other])
        self._first.rollback(CHANGING)
        self._first.remove(CHANGING, self._other)

    def scale(self) -> None:
        for count in (_WORKERS + 1, 1, _WORKERS):
            self._first.scale(CHANGING, count)

    def restart_replica(self) -> None:
        self._second.stop()
        self._second = self._start(int(self.addresses[1].rpartition(":")[2]))

    def kill_replica(self) -> None:
        with self._killing():
            running.front(self._second).kill()
            self._second.stop()
        self.restart_replica()

    def _start(self, port: int | None) -> tensorferry.Server:
        return tensorferry.serve(
            self._steady,
            self._changing["1.0"],
            engine="native",
            workers=_WORKERS,
            port=port,
            key=self.key,
            settings=_SETTINGS,
        )

    @contextlib.contextmanager
    def _victim(self) -> Iterator[psutil.Process]:
        model, is_first = next(self._places)
        server = self._first if is_first else self._second
        yield next(each for each in running.workers(server, model) if each != self._survivor)
        self._wait_until(
            lambda: len(running.workers(server, model)) == _WORKERS, "a worker was not replaced"
        )

    @contextlib.contextmanager
    def _killing(self) -> Iterator[None]:
        self._killing_until = math.inf
        yield
        self._killing_until = time.monotonic()

    def _wait_until(self, condition: Callable[[], bool], otherwise: str) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while not condition():
            if time.monotonic() > deadline:
                raise RuntimeError(f"after {_PATIENCE_S} s, {otherwise}")
            time.sleep(0.05)


@contextlib.contextmanager
def _suspended(process: psutil.Process) -> Iterator[None]:
    process.suspend()
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
