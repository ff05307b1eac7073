"""How a call names its session, on a server that holds the state. docs/sessions.md has the rest."""

from __future__ import annotations

from typing import NamedTuple

ID_HEADER = "x-session-id"
STEP_HEADER = "x-session-step"
END_HEADER = "x-session-end"
NEW = "new"  # in place of an id
END_NOW = "now"

# A refusal's text starts with one of these.
LOST = "Session lost: "
ELSEWHERE = f"{LOST}it began on another server, or on this one before a restart"
FULL = "No room for sessions: "
TAKEN = "Session taken: its id has been chosen twice"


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
