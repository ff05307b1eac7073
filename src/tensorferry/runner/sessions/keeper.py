"""Opens a request's state, and runs the request with it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tensorferry.errors import InvalidInput, SessionLost
from tensorferry.runner import causes
from tensorferry.runner.request import Request, Values
from tensorferry.runner.sessions.declared import Declared
from tensorferry.runner.sessions.found import Found
from tensorferry.runner.sessions.session import Session, digest
from tensorferry.wire.decoder import decode
from tensorferry.wire.encoder import Message

SHARED_VARIABLE = "TENSORFERRY_SHARED_STATE"
HOW_TO_SHARE = (
    "If all callers are meant to share one state, pack the model with `state: shared` in its "
    f"config, or start the server with its name in {SHARED_VARIABLE}"
)


class Keeper:
    """Start-up sets its attributes. Until then, it lets every request run as it is."""

    declared: Declared | None = None
    found: Found | None = None
    refusal = ""  # for a call outside a session
    obstacle = ""  # why the model can have no sessions
    _stamp = b""
    _streams = 0  # that have begun and not ended

    def name_model(self, identity: object) -> None:
        """State is then refused by any other model, and by one with other places for it."""
        about = identity, self.declared and self.declared.links, self.found and self.found.labels
        self._stamp = digest(repr(about).encode(errors="replace"))

    def admit(self, request: Request) -> None:
        """Raises if the request needs a session, or if its state cannot be used."""
        session = request.session
        if session is None or self.obstacle:
            raise InvalidInput(self.obstacle or self.refusal)
        try:
            self._open(session)
            inputs = self.declared.thaw(session.declared) if self.declared else []
            session.values = self.found.thaw(session.found) if self.found else []
        except SessionLost:
            raise
        except Exception as cause:
            raise InvalidInput(f"the session's state is invalid: {causes.summary(cause)}") from None
        if self.declared:
            self.declared.add_inputs(request, inputs)

    def note_reply(self, request: Request, session: Session, reply: Any) -> None:
        if self.declared:
            following = self.declared.next_in(reply, may_lack=request.yields)
            session.declared = following or session.declared

    def run(
        self, request: Request, session: Session, work: Callable[..., None], *, more_follow: bool
    ) -> None:
        """Do the request's work while the model has the session's found state."""
        found = self.found
        assert found
        outer = self._outer(found)
        try:
            with request.during("decode"):
                found.write(session.values)
            if request.pending:
                work(request, more_follow=more_follow or outer is not None)
            if request.error is None:
                with request.during("encode"):
                    session.found = found.freeze(found.read())
        finally:
            found.write(outer or ())

    def stream(self, request: Request, session: Session, values: Values) -> Values:
        """Other requests may run between two values, so the state is swapped for each."""
        self._streams += 1
        try:
            while True:
                with self._swapped(session):
                    if (value := next(values, None)) is None:
                        break
                    if self.found:
                        value.detach()  # it may hold a tensor that is about to be swapped out
                yield beside(value, request) if session.is_carried else value
        finally:
            try:
                with self._swapped(session):
                    values.close()
            finally:
                self._streams -= 1
        if self.found:
            session.found = self.found.freeze(session.values)
        if session.is_carried and not request.abandoned and request.error is None:
            yield _checked({"state": session.sealed()}, request)

    def _open(self, session: Session) -> None:
        session.open(self._stamp)
        if not session.state:
            session.declared = self.declared.first if self.declared else []
            session.found = self.found.first if self.found else []
        elif self.found and session.is_carried:
            self.found.check(session.found)

    def _outer(self, found: Found) -> list[Any] | None:
        """What to put back afterwards.

        Nothing, if every call brings its own state. But open streams are stepped in turn only for
        as long as the handler looks unchanged.
        """
        return None if self.refusal and not self._streams else found.read()

    @contextlib.contextmanager
    def _swapped(self, session: Session) -> Iterator[None]:
        found = self.found
        if found is None:
            yield
            return
        outer = self._outer(found)
        try:
            found.write(session.values)
            yield
            session.values = found.read()
        finally:
            found.write(outer or ())


def beside(reply: Message, request: Request, **more: bytes) -> Message:
    """A reply for a client that carries its state."""
    return _checked({"value": decode(bytearray(reply.to_bytes()), copy=False), **more}, request)


def _checked(value: object, request: Request) -> Message:
    message = Message(value)
    request.check_size(message.size)
    return message
