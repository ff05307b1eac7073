"""The server's log, on stdout. A thread writes it, so that a slow reader cannot stop the front."""

from __future__ import annotations

import contextlib
import logging
import logging.handlers
import queue
import sys
from collections.abc import Iterator

_MAX_WAITING_LINES = 20_000


class _Handler(logging.handlers.QueueHandler):
    def __init__(self, lines: queue.SimpleQueue[logging.LogRecord]) -> None:
        super().__init__(lines)
        self._lines = lines

    def emit(self, record: logging.LogRecord) -> None:
        vars(record).setdefault("source", "front")
        is_own = record.name.startswith("tensorferry") and vars(record)["source"] == "front"
        if is_own or self._lines.qsize() < _MAX_WAITING_LINES:
            super().emit(record)


@contextlib.contextmanager
def to_stdout() -> Iterator[None]:
    lines: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    output = logging.StreamHandler(sys.stdout)
    form = "%(asctime)s,%(msecs)03d %(levelname)s %(source)s - %(message)s"
    output.setFormatter(logging.Formatter(form, "%Y-%m-%dT%H:%M:%S"))
    logging.root.addHandler(_Handler(lines))
    logging.getLogger("tensorferry").setLevel(logging.INFO)
    writer = logging.handlers.QueueListener(lines, output)
    writer.start()
    try:
        yield
    finally:
        writer.stop()
