"""The state of each caller's session, which the front holds so that any worker can take a call."""

from __future__ import annotations

import collections
import re
import secrets
import time
from collections.abc import Mapping
from typing import Protocol

from tensorferry.engines.native.config import SessionLimits
from tensorferry.engines.native.jobs import Job
from tensorferry.engines.native.versions import Version
from tensorferry.errors import quoted
from tensorferry.protocol import calls, sessions
from tensorferry.protocol.calls import Failure
from tensorferry.protocol.sessions import Turn

_MAX_WAITING = 64  # calls of one session
_MAX_WAITING_BYTES = 2**30  # of all requests that wait for an earlier call of their session
_STEP = re.compile(r"([0-9]{1,18})(?:\.([0-9]{1,18}))?")

_Key = tuple[str, bool, str]  # the model's name, whether the caller chose the id, and the id


class Versions(Protocol):
    def admit(self, name: str, version: str, size: int) -> Version: ...

    def is_published(self, version: Version) -> bool: ...


class Session:
    state = b""  # only a worker can read it. Empty for the model's first state
    before: bytes | None = None  # the last step's, in case that step's reply was lost
    steps = 0
    latest = 0, 0  # the highest step and attempt that have come
    held_bytes = 0
    connection = ""  # on which it began
    is_contested = False  # another caller has chosen its id too, and may go on calling

    def __init__(self, key: _Key, version: Version) -> None:
        self.key = key
        self.version = version
        self.used_at = time.monotonic()
        self.visits: collections.deque[Visit] = collections.deque()  # only the first one runs


class Sessions:
    def __init__(self, limits: SessionLimits, versions: Versions) -> None:
        self._limits = limits
        self._versions = versions
        self._by_key: collections.OrderedDict[_Key, Session] = collections.OrderedDict()  # by use
        self._cut_off: dict[_Key, None] = {}  # chosen ids whose callers may not know of their end
        self._prefix = secrets.token_hex(4)  # of this server's ids
        self._held_bytes = 0
        self.waiting_bytes = 0

    def turn_in(self, headers: Mapping[str, str]) -> Turn | None:
        """From HTTP's headers or gRPC's metadata. Raises `Failure`."""
        step = headers.get(sessions.STEP_HEADER, "")
        end = headers.get(sessions.END_HEADER, "")
        if sessions.ID_HEADER in headers:
            return self.turn_of(headers[sessions.ID_HEADER], step, end)
        if step or end:
            raise calls.bad_request(f"a session's step or end needs its {sessions.ID_HEADER}")
        return None

    def turn_of(self, session_id: str, step: str = "", end: str = "") -> Turn:
        """Raises `Failure`."""
        if end not in ("", "false", "true", sessions.END_NOW):
            raise calls.bad_request(
                f"expected a session's end to be true or now, got {quoted(end)}"
            )
        numbers = _STEP.fullmatch(step)
        if step and not numbers:
            raise calls.bad_request(f"expected a session's step to be a number, got {quoted(step)}")
        starts = session_id == sessions.NEW
        return Turn(
            self._prefix + secrets.token_hex(16) if starts else session_id,
            False,
            starts,
            end in ("true", sessions.END_NOW),
            end != sessions.END_NOW,
            int(numbers[1]) if numbers else None,
            int(numbers[2] or 0) if numbers else 0,
        )

    def enter(self, name: str, number: str, turn: Turn, size: int) -> Visit:
        """A call's place in its session. Raises `Failure`, and then nothing has changed."""
        key = name, turn.is_chosen, turn.id
        if turn.connection:
            self._check_caller(key, turn)
        session = self._start(key, number, size) if turn.starts else self._find(key, number, size)
        if turn.starts:
            session.connection = turn.connection
            session.is_contested = key in self._cut_off
        if turn.ends:
            self.forget(session)  # the calls that have come so far still run
        return Visit(self, session, turn)

    def start_or_end(self, name: str, number: str, turn: Turn) -> None:
        """For a turn that does not run the model. Raises `Failure`."""
        key = name, turn.is_chosen, turn.id
        if turn.starts:
            self._start(key, number, 0)
        if turn.ends and key in self._by_key:
            self.forget(self._by_key[key])
        elif turn.ends and self._is_foreign(key):
            raise self._elsewhere()

    def check(self, now: float) -> None:
        """Called several times a second, to end the sessions that have been idle too long."""
        while self._by_key:
            session = next(iter(self._by_key.values()))
            if now - session.used_at <= self._limits.idle_seconds:
                return
            if session.visits:
                self.touch(session)
            else:
                self._cut(session)

    def end_all_of(self, version: Version) -> None:
        for session in [each for each in self._by_key.values() if each.version is version]:
            self._cut(session)

    # Visits call these.

    def forget(self, session: Session) -> None:
        if self._is_held(session):
            del self._by_key[session.key]
            self._held_bytes -= session.held_bytes

    def touch(self, session: Session) -> None:
        session.used_at = time.monotonic()
        if self._is_held(session):
            self._by_key.move_to_end(session.key)

    def check_version(self, session: Session, size: int) -> None:
        if not self._versions.is_published(session.version):
            raise _lost("its version of the model has been removed or replaced")
        self._versions.admit(session.key[0], session.version.model.version, size)

    def store(self, session: Session, state: bytes, before: bytes | None) -> None:
        """Raises `Failure` if that needs more memory than is left."""
        size = len(state) + len(before or b"")
        if self._is_held(session):
            total = self._held_bytes + size - session.held_bytes
            if total > self._limits.memory:
                raise _full(
                    f"with this call's, their state would take {total:,} bytes, over "
                    f"max_session_memory, which is {self._limits.memory:,}"
                )
            self._held_bytes = total
        session.held_bytes = size
        session.state = state
        session.before = before

    def _cut(self, session: Session) -> None:
        self.forget(session)
        if session.connection:
            self._cut_off[session.key] = None
        if len(self._cut_off) > self._limits.most:
            del self._cut_off[next(iter(self._cut_off))]

    def _check_caller(self, key: _Key, turn: Turn) -> None:
        """Keeps apart callers that have chosen the same id."""
        session = self._by_key.get(key)
        if turn.starts:
            if session is None or not (session.steps or session.visits):  # its first call failed
                return
            session.is_contested = True
        elif session and (not session.is_contested or turn.connection == session.connection):
            return
        else:
            self._cut_off.pop(key, None)  # now its caller knows
        if session:
            raise Failure(sessions.TAKEN, 409, "SessionTaken", "ABORTED")

    def _start(self, key: _Key, number: str, size: int) -> Session:
        version = self._versions.admit(key[0], number, size)
        if key in self._by_key:
            self.forget(self._by_key[key])
        if len(self._by_key) >= self._limits.most:
            raise _full(f"the server has {self._limits.most:,}, which is its max_sessions")
        session = self._by_key[key] = Session(key, version)
        return session

    def _find(self, key: _Key, number: str, size: int) -> Session:
        if (session := self._by_key.get(key)) is None:
            if self._is_foreign(key):
                raise self._elsewhere()
            raise _lost(
                f"model {quoted(key[0])} has none of that id. A session ends when "
                "it is closed, when its version is removed or replaced, and after "
                f"{self._limits.idle_seconds:g} s without a call (session_timeout)"
            )
        version = session.version
        if number not in ("", version.model.version):
            raise calls.bad_request(f"the session began on {version.title}, and stays on that")
        self.check_version(session, size)
        is_full = len(session.visits) > _MAX_WAITING
        if session.visits and (is_full or self.waiting_bytes + size > _MAX_WAITING_BYTES):
            raise calls.no_worker(key[0], "too many calls wait for earlier ones of their session")
        return session

    def _elsewhere(self) -> Failure:
        return _lost(f"{sessions.ELSEWHERE} (this is server {self._prefix})")

    def _is_held(self, session: Session) -> bool:
        return self._by_key.get(session.key) is session

    def _is_foreign(self, key: _Key) -> bool:
        _, is_chosen, session_id = key
        return not is_chosen and not session_id.startswith(self._prefix)


class Visit:
    """One call in a session. Call `submit` at once, and `leave` when its job is closed."""

    _job: Job

    def __init__(self, table: Sessions, session: Session, turn: Turn) -> None:
        self._table = table
        self._session = session
        self._turn = turn
        self.version = session.version

    def submit(self, job: Job) -> None:
        """The job joins its version's queue once the session's earlier calls have ended."""
        self._job = job
        visits = self._session.visits
        visits.append(self)
        if len(visits) == 1:
            self._run()
        else:
            self._table.waiting_bytes += job.size

    def leave(self) -> None:
        """From now on, the call cannot change the state."""
        session = self._session
        visits = session.visits
        self._job.keep_state = None
        self._table.touch(session)
        if self._turn.starts and not (self._turn.is_chosen or session.steps or self._job.is_stream):
            self._table.forget(session)  # its caller may not even know the id
        if visits and visits[0] is self:
            visits.popleft()
            self._run_next()
        elif self in visits:
            visits.remove(self)
            self._table.waiting_bytes -= self._job.size
            self._job.release_body()

    def _run_next(self) -> None:
        if self._session.visits:
            following = self._session.visits[0]
            self._table.waiting_bytes -= following._job.size
            following._run(has_waited=True)

    def _run(self, *, has_waited: bool = False) -> None:
        job = self._job
        try:
            if has_waited:
                self._table.check_version(self._session, job.size)
            if self._turn.step is not None:
                self._go_to(self._turn.step)
        except Failure as failure:
            job.release_body()
            job.put(failure)
            return
        job.state = self._session.state
        job.keep_state = self._keep
        self.version.submit(job)

    def _go_to(self, step: int) -> None:
        session = self._session
        is_current = (step, self._turn.attempt) >= session.latest
        if is_current and step == session.steps - 1 and session.before is not None:
            self._table.store(session, session.before, None)
            session.steps = step
        elif not is_current or step != session.steps:
            text = f"the call is out of order: it is step {step}, and the next is {session.steps}"
            raise Failure(text, 409, "OutOfOrder", "ABORTED")
        session.latest = step, self._turn.attempt

    def _keep(self, state: bytes) -> Failure | None:
        session = self._session
        try:
            self._table.store(session, state, None if self._turn.step is None else session.state)
        except Failure as failure:
            return failure
        session.steps += 1
        return None


def _lost(text: str) -> Failure:
    return Failure(sessions.LOST + text, 410, "SessionLost", "NOT_FOUND")


def _full(why: str) -> Failure:
    return Failure(sessions.FULL + why, 503, "ServiceUnavailableException", "RESOURCE_EXHAUSTED")
