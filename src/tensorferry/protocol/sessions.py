"""How a call names its session, or carries its state. docs/sessions.md has the rest."""

from __future__ import annotations

from typing import Any, NamedTuple

from tensorferry.errors import DecodeError

ID_HEADER = "x-session-id"
STEP_HEADER = "x-session-step"
END_HEADER = "x-session-end"
NEW = "new"  # in place of an id
END_NOW = "now"

# A refusal's text starts with one of these.
LOST = "Session lost: "
FULL = "No room for sessions: "
TAKEN = "Session taken: its id has been chosen twice"
ELSEWHERE = "it began on another server, or on this one before a restart"

CUT_SHORT = "the stream has been ended by a later call of its session, and has changed no state"


class Turn(NamedTuple):
    """One call's part in a session."""

    id: str
    # The caller has chosen the id. Such ids never reach a session that the server has named.
    is_chosen: bool = False
    starts: bool = False  # from the model's first state, in place of any session of that id
    ends: bool = False
    runs: bool = True  # otherwise the call only starts or ends the session
    # How many of the session's calls the caller has seen succeed. If that is one fewer than the
    # server has, the last reply was lost, and this call takes the place of that one.
    step: int | None = None
    attempt: int = 0  # grows with each try, so that one which was held up on its way cannot count
    # Set if other callers may choose the same id. A session that is in use is then never replaced.
    connection: str = ""


class Carried:
    """The state of a session that its client carries. Only the model's worker can read it."""

    _state = b""

    def request(self, value: Any) -> dict[str, Any]:
        return {"value": value, "state": self._state}

    def checked(self, reply: Any) -> dict[str, Any]:
        """A reply has a value and the next state. A stream's last one has only the state."""
        if not isinstance(reply, dict) or not reply.keys() & {"value", "state"}:
            raise DecodeError("the reply is not that of a call in a session")
        return reply

    def take(self, reply: Any) -> dict[str, Any]:
        """Go on from the state in this reply."""
        if type(state := self.checked(reply).get("state")) is not bytes:
            raise DecodeError("the reply lacks the session's state")
        self._state = state
        return self.checked(reply)
