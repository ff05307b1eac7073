"""Finds out whether a model keeps state and where, and sets the runner up for sessions."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tensorferry.errors import Error, listed
from tensorferry.runner.core import Runner
from tensorferry.runner.loading.aot import AotModel
from tensorferry.runner.sessions.declared import Declared
from tensorferry.runner.sessions.found import Found
from tensorferry.runner.sessions.keeper import HOW_TO_SHARE, SHARED_VARIABLE
from tensorferry.runner.sessions.session import Session
from tensorferry.runner.settings import SHARED
from tensorferry.runner.startup.examples import run_example
from tensorferry.runner.startup.learning import Learner, assigned_by_code
from tensorferry.runner.startup.probing import Probe, is_generator
from tensorferry.runner.state.reach import Place, Reach
from tensorferry.runner.state.snapshot import State
from tensorferry.wire.decoder import decode
from tensorferry.wire.encoder import encode

_CANNOT_UNDO = "what a call changes is too large to copy, or cannot be put back"
_UNEXPLAINED = (
    "the model can have no sessions, as its answers vary through something that cannot be seen, "
    "such as a clock or compiled code"
)
_COMPILED = "AOTInductor hides them, unlike an exported program"
_IN_SESSION = (
    "Call it in a session: `with client.session(NAME) as session: session.predict(...)`, or "
    "`tensorferry predict --session`"
)


class Finding(NamedTuple):
    labels: Sequence[str] = ()  # of the places that calls write to
    is_state: bool = False  # an answer depends on earlier calls
    found: Found | None = None
    obstacle: str = ""  # why its state cannot be carried


def is_shared(runner: Runner) -> bool:
    names = re.split(r"\s*,\s*", os.environ.get(SHARED_VARIABLE, "").strip())
    state = runner.settings.state
    return state == SHARED or (not state and runner.handler.context.model_name in names)


def examine_state(runner: Runner, loaded: State, set_up: State, *, varies: bool) -> Finding:
    """`set_up` is the state after one example. `varies` says that its two runs differed."""
    reach = runner.state.reach()
    is_hidden = varies and holds_iterator(reach)
    probe = Probe(runner, loaded, reach)
    if isinstance(aot := runner.loaded, AotModel) and probe.finds_state_in_code(aot.load_code):
        return Finding(["the compiled code's buffers"], True, None, _COMPILED)
    probe.answer(probe.requests[-1])
    changed = _without_generators(loaded.changed_places())
    if not changed and not is_hidden:
        if varies:
            probe.run(probe.requests[:1] * 2)
        if probe.finds_state():
            return Finding(obstacle=_UNEXPLAINED)
        # Other requests may change what no example does, and sessions must keep that apart.
        return Finding(found=Learner(runner, reach, []).if_harmless())
    keeps_changing = _without_generators(set_up.changed_places())
    runner.passes_can_be_undone = set_up.restore()
    can_undo = loaded.restore()

    first = probe.requests[0]
    probe.run([*probe.requests, first])
    changed += _without_generators(loaded.changed_places())
    probe.run([*reversed(probe.requests), first])
    if keeps_changing:
        probe.go_on()
    changed += _without_generators(loaded.changed_places())
    labels = list(dict.fromkeys(place.label for place in [*keeps_changing, *changed]))

    is_state = probe.finds_state()
    if not can_undo or not loaded.restore():
        return Finding(labels, is_state, None, _CANNOT_UNDO * is_state)
    if not is_state and not keeps_changing and not assigned_by_code(runner, reach):
        return Finding()
    learner = Learner(runner, reach, changed)
    is_noisy = probe.repeat(learner.look)
    loaded.restore()
    if is_noisy and is_hidden:
        return Finding(
            labels or ["an iterator"], True, None, "how far an iterator has come cannot be saved"
        )
    if not probe.finds_state():
        labels = list(dict.fromkeys(place.label for place in keeps_changing))
        return Finding(labels, False, learner.if_harmless(any_size=bool(keeps_changing)))
    found = runner.sessions.found = learner.found()
    holds = probe.holds_in_sessions()
    runner.sessions.found = None
    loaded.restore()
    if holds:
        return Finding(list(dict.fromkeys(found.labels)), True, found)
    why = learner.left_out or ["a part of it lies where it cannot be saved"]
    return Finding(labels, True, None, why[0])


def holds_iterator(reach: Reach) -> bool:
    """How far an iterator has come cannot be saved, so it may be why an answer varies."""
    return any(isinstance(place.holder, Iterator) for place in reach.places.values())


def report_state(runner: Runner, finding: Finding) -> None:
    """Called before batching is examined, which depends on it."""
    places = listed(finding.labels, 3)
    runner.keeps_state = is_shared(runner)
    runner.swaps_state = finding.is_state and not runner.keeps_state
    if finding.is_state and runner.keeps_state:
        runner.notes.append(
            f"the model keeps state between calls, in {places}. It is reset after warmup. From "
            "then on each worker has its own state, which all of its callers share"
        )
    elif finding.is_state:
        runner.notes.append(
            f"the model keeps state between calls, in {places}, so it is called in sessions"
        )
    elif finding.labels:
        runner.notes.append(f"each call writes to {places}, which changes no example's answer")


def open_sessions(runner: Runner, finding: Finding, *, was_reloaded: bool) -> None:
    """From now on, a call that needs a session is refused outside one."""
    keeper = runner.sessions
    links = runner.settings.state
    if is_shared(runner):
        keeper.obstacle = "the model has no sessions, as it is set to `state: shared`"
        return
    if not runner.examples:
        if links:
            raise Error('setting "state": a session starts from the first example, so give one')
        keeper.obstacle = (
            "the model has no example to show its state; pack it with one for sessions"
        )
        return
    if not was_reloaded and (finding.is_state or not links):
        keeper.found = finding.found
    if finding.is_state:
        places = listed(finding.labels, 3)
        keeps = f"the model's answer depends on earlier calls, as it keeps state (in {places})"
        keeper.refusal = f"{keeps}. {_IN_SESSION}. {HOW_TO_SHARE}"
    if finding.is_state and keeper.found:
        runner.state.swapped = [(id(each), None) for each in keeper.found.changed_in_place]
    elif finding.is_state:
        keeper.obstacle = (
            f"{keeps}, and a session cannot carry that state: {finding.obstacle or _CANNOT_UNDO}. "
            f"Keep it in tensors or plain values. {HOW_TO_SHARE}"
        )
    elif finding.obstacle and not links:
        keeper.obstacle = finding.obstacle
    if isinstance(links, dict):
        keeper.declared = _declared(runner, links)
        keeper.refusal = f"the model has state, in its input {listed(links)}. {_IN_SESSION}"
    keeper.name_model(runner.handler.manifest)


def check_declared(runner: Runner) -> None:
    """Make two calls in a session, so that an output which does not fit its input shows now."""
    links = runner.settings.state
    if not isinstance(links, dict) or not runner.examples:
        return
    keeper = runner.sessions
    keeper.declared = _declared(runner, links)
    name, message = next(iter(runner.examples.items()))
    inputs = runner.intake.inputs_of(decode(message))
    message = encode({key: value for key, value in inputs.items() if key not in links})
    session = Session(b"")
    for step in (f"{name} in a session", f"{name}, with the state that it has left,"):
        run_example(runner, step, message, session=session)
        session = Session(session.sealed())
    keeper.declared = None


def _declared(runner: Runner, links: dict[str, str]) -> Declared:
    example = decode(next(iter(runner.examples.values())))
    return Declared(links, runner.intake, runner.intake.inputs_of(example))


def _without_generators(places: Iterable[Place]) -> list[Place]:
    return [place for place in places if not is_generator(place)]
