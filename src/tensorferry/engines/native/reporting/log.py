"""The server's log, on stdout. A thread writes it, so that a slow reader cannot stop the front."""

from __future__ import annotations

import contextlib
import logging
import queue
import re
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence

from tensorferry.engines.logs import json_line
from tensorferry.errors import printable, quoted

_MAX_WAITING_CHARS = 2**23
_LAST_LINES_S = 2.0
_PLAIN = re.compile(r"[\w.:/-]+", re.ASCII)


class _Text(logging.Formatter):
    """A record may have `fields`, and a `traceback` as a list of lines.

    Any library's message may quote a caller, so none can start a line of its own.
    """

    def format(self, record: logging.LogRecord) -> str:
        extra = vars(record)
        moment = f"{self.formatTime(record, '%Y-%m-%dT%H:%M:%S')},{int(record.msecs):03d}"
        start = f"{moment} {record.levelname} {extra['source']} - "
        pairs = [f"{name}={_word(value)}" for name, value in extra.get("fields", {}).items()]
        lines = [" ".join([printable(record.getMessage()), *pairs])]
        lines += [f"  {printable(line)}" for line in _traceback_of(record)]
        return "\n".join(start + line for line in lines)


class _Json(logging.Formatter):
    """Also has the fields `about` a worker, which in text its source gives."""

    def format(self, record: logging.LogRecord) -> str:
        extra = vars(record)
        fields = {**extra.get("about", {}), **extra.get("fields", {})}
        if lines := _traceback_of(record):
            fields["traceback"] = "\n".join(lines)
        return json_line(record.getMessage(), record.levelname, extra["source"], fields)


def _traceback_of(record: logging.LogRecord) -> Sequence[str]:
    if record.exc_info:
        return "".join(traceback.format_exception(*record.exc_info)).splitlines()
    return getattr(record, "traceback", ())


def _word(value: object) -> str:
    """In quotes unless it is plain, so that a caller's text cannot pass for another field."""
    text = str(value)
    return text if _PLAIN.fullmatch(text) else quoted(text, len(text))


class _Handler(logging.Handler):
    """Drops lines while too many are waiting, and then says so."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        # Two counts, so that no two threads change the same one.
        self._queued_chars = 0
        self._written_chars = 0
        self._dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        source = vars(record).setdefault("source", "front")
        is_own = source == "front" and record.name.startswith("tensorferry")
        is_own &= "fields" not in vars(record)  # callers can cause a flood of those
        # The server's own lines have room left when a worker's have filled theirs.
        if self._queued_chars - self._written_chars > _MAX_WAITING_CHARS * (2 if is_own else 1):
            self._dropped += 1
            return
        if self._dropped:
            text = f"{self._dropped:,} lines were dropped, as the log was read too slowly"
            fields = {"msg": text, "levelname": "WARNING", "source": "front"}
            self._put(logging.makeLogRecord(fields))
            self._dropped = 0
        self._put(record)

    def write_lines(self) -> None:
        for line in iter(self.lines.get, None):
            assert line is not None
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.write(line)
                sys.stdout.flush()
            self._written_chars += len(line)

    def _put(self, record: logging.LogRecord) -> None:
        try:
            line = f"{self.format(record)}\n"
        except Exception:
            self.handleError(record)
            return
        self._queued_chars += len(line)
        self.lines.put(line)


@contextlib.contextmanager
def to_stdout(log_format: str) -> Iterator[None]:
    handler = _Handler()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.root.addHandler(handler)
    logging.getLogger("tensorferry").setLevel(logging.INFO)
    # grpcio would log a traceback for each caller that leaves while its reply is being sent.
    logging.getLogger("grpc._cython.cygrpc").addFilter(
        lambda record: "ExecuteBatchError" not in str(record.msg)
    )
    writer = threading.Thread(target=handler.write_lines, daemon=True)
    writer.start()
    try:
        yield
    finally:
        handler.lines.put(None)
        writer.join(_LAST_LINES_S)
