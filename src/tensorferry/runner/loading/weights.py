"""Loads a checkpoint's weights into a class, choosing the part of the file that fits it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from tensorferry.errors import Error, listed, quoted, suggestion
from tensorferry.files.binary.state_dicts import VERSIONS, restored, storable
from tensorferry.files.binary.unpickler import QUANTIZED, Foreign
from tensorferry.files.checkpoints import Checkpoint, pickled_objects
from tensorferry.runner import causes
from tensorferry.runner.loading.candidates import (
    WHOLE_FILE,
    Candidate,
    containers_in,
    is_metric,
    is_not_a_weight,
    likely_candidates,
    usual_candidate,
)
from tensorferry.runner.loading.untrained import same_values
from tensorferry.torch_internals import STATE_DICT_METADATA, module_version

_CHOOSE = "with --weights-key or weights_key="


class Filled(NamedTuple):
    model: torch.nn.Module
    state: dict[str, Any]  # the weights that were loaded, in storable form
    note: str  # for the user, if the choice was not obvious


class _Fit(NamedTuple):
    candidate: Candidate
    state: dict[str, Any]


class _Loader:
    """Loads each candidate into a new model, as a failed load may leave some weights behind."""

    def __init__(self, build: Callable[[], torch.nn.Module]) -> None:
        self._build = build
        self._model: torch.nn.Module | None = build()
        self._latest: Candidate | None = None
        self.class_name = type(self._model).__name__
        self.names = set(self._model.state_dict())
        self.fits: list[_Fit] = []
        self.misfits: list[tuple[Candidate, str]] = []

    def run(self, candidate: Candidate) -> None:
        try:
            self.fits.append(_Fit(candidate, self._load(candidate)))
        except Error as error:
            self.misfits.append((candidate, str(error)))

    def model_with(self, candidate: Candidate) -> torch.nn.Module:
        if self._latest is not candidate:
            self._load(candidate)
        assert self._model is not None
        return self._model

    def _load(self, candidate: Candidate) -> dict[str, Any]:
        if self._model is None or self._latest is not None:
            self._model = None  # so that there are never two in memory
            self._model = self._build()
        self._latest = candidate
        return _fill(self._model, candidate)


def fill(build: Callable[[], torch.nn.Module], checkpoint: Checkpoint, key: str | None) -> Filled:
    """`key` is the user's choice of a candidate: its name, or the start of its name."""
    loader = _Loader(build)
    usual = usual_candidate(checkpoint.tree, loader.names)
    candidates = likely_candidates(checkpoint.tree, loader.names)
    if usual:  # try it even if no key matches, as a class may rename keys while it loads
        others = [candidate for candidate in candidates if candidate.name != usual.name]
        is_likely = len(others) < len(candidates)
        candidates = [usual, *others] if is_likely else [*others, usual]
    for candidate in candidates if key is None else _chosen(candidates, key, checkpoint):
        loader.run(candidate)
    if not loader.fits:
        raise _nothing_fits(checkpoint, loader)

    best = next((fit for fit in loader.fits if fit.candidate is usual), loader.fits[0])
    candidate = best.candidate
    alternatives = [fit.candidate.name for fit in loader.fits if not _agree(fit, best)]
    # For compatibility with release 0.1, such a file loads its usual candidate even if others fit.
    is_usual = candidate is usual and checkpoint.is_weights_only and not _skipped(best)
    if alternatives and not is_usual:
        raise Error(
            f"{checkpoint.path} holds several sets of weights that fit {loader.class_name}: "
            f"{listed(fit.candidate.name for fit in loader.fits)}. Choose one {_CHOOSE}"
        )
    # The fit may be a coincidence if other layers in the dict have the same names but other sizes,
    # or if the prefix is only a part of a layer's name, as in aux_fc.
    siblings = (other for other, _ in loader.misfits if other.place == candidate.place)
    has_same_names = any(loader.names & other.entries.keys() for other in siblings)
    if key is None and candidate.left_out and (has_same_names or candidate.prefix.endswith("_")):
        raise Error(
            f"{checkpoint.path} seems to hold a larger model than {loader.class_name}, which fits "
            f"only its part {quoted(candidate.name)}. To serve that part, name it {_CHOOSE}"
        )
    note = _note(best, alternatives, loader, is_expected=key is not None or candidate is usual)
    return Filled(loader.model_with(candidate), best.state, note)


def _note(best: _Fit, alternatives: list[str], loader: _Loader, *, is_expected: bool) -> str:
    candidate = best.candidate
    metrics = sorted(key for key in _skipped(best) if is_metric(key, candidate.entries[key]))
    if is_expected and not alternatives and not metrics:
        return ""
    left_out = [*candidate.left_out, *metrics]
    note = f"took the weights under {quoted(candidate.name)}"
    note += f", and left out {listed(left_out, 3)}" if left_out else ""
    note += f". {listed(alternatives)} would fit too; choose {_CHOOSE}" if alternatives else ""
    for other, reason in loader.misfits:
        if loader.names & other.entries.keys():  # the user may have meant this one
            return f"{note}. Those under {quoted(other.name)} do not fit: {reason}"
    return note


def _chosen(candidates: list[Candidate], key: str, checkpoint: Checkpoint) -> list[Candidate]:
    key = key.rstrip(".") or key
    exact = [candidate for candidate in candidates if candidate.name == key]
    if chosen := exact or [
        candidate for candidate in candidates if candidate.name.startswith(f"{key}.")
    ]:
        return chosen
    names = [candidate.name for candidate in candidates if candidate.name != WHOLE_FILE] or [
        WHOLE_FILE
    ]
    raise Error(
        f"{checkpoint.path} has no weights for this class under {quoted(key)}"
        f"{suggestion(key, names)}; the candidates are {listed(names)}"
    )


def _fill(model: torch.nn.Module, candidate: Candidate) -> dict[str, Any]:
    """Returns the entries that the model took. Raises `Error` if they do not fit."""
    own = model.state_dict(keep_vars=True)
    stored: dict[str, Any] = {}
    state: OrderedDict[str, Any] = OrderedDict()
    for key, item in candidate.entries.items():
        try:
            state[key] = restored(plain := storable(item))
            stored[key] = plain
        except Exception as error:
            if key in own or not is_not_a_weight(key, item):
                raise Error(f"cannot read {quoted(key)}: {causes.summary(error)}") from None
    # A copied state dict loses its `_metadata`, and torch's quantized layers would then expect the
    # keys of their first version.
    current = {
        path: {"version": module_version(part)}
        for path, part in model.named_modules()
        if type(part).__module__.startswith("torch.ao.")
    }
    stored[VERSIONS] = storable({**current, **candidate.versions})
    vars(state)[STATE_DICT_METADATA] = restored(stored[VERSIONS])
    try:
        missing, unused = model.load_state_dict(state, strict=False)
    except KeyError as error:  # as quantized layers report it
        raise Error(f"missing {quoted(error.args[0])}") from None
    except Exception as error:
        raise Error(" ".join(causes.summary(error).split())[:600]) from None
    # safetensors keeps one name for tied weights.
    filled = {id(own[key]) for key in state if torch.is_tensor(own.get(key))}
    missing = [key for key in missing if id(own.get(key)) not in filled]
    surplus = [key for key in unused if not is_not_a_weight(key, state.get(key))]
    if missing or surplus:
        problems = {"missing": ", ".join(missing), "surplus": ", ".join(surplus)}
        raise Error(
            ", ".join(f"{how} {quoted(keys, 300)}" for how, keys in problems.items() if keys)
        )
    return {key: item for key, item in stored.items() if key not in unused}


def _skipped(fit: _Fit) -> Collection[str]:
    return fit.candidate.entries.keys() - fit.state.keys()


def _agree(one: _Fit, other: _Fit) -> bool:
    states = ({**fit.state, VERSIONS: None} for fit in (one, other))
    return one is other or same_values(*states)


def _nothing_fits(checkpoint: Checkpoint, loader: _Loader) -> Error:
    objects = [part for _, part in containers_in(checkpoint.tree) if type(part) is Foreign]
    for part in objects:
        if part.is_module:
            return pickled_objects(checkpoint.path, part.path)
    if not loader.misfits:
        top = checkpoint.tree
        what = f", but a pickled {quoted(top.path)}" if type(top) is Foreign else ""
        return Error(
            f"{checkpoint.path} holds no state dict with the keys of {loader.class_name}{what}"
        )
    candidate, reason = loader.misfits[0]
    where = f" under {quoted(candidate.name)}" if candidate.name != WHOLE_FILE else ""
    if inner := [key for key, item in candidate.entries.items() if isinstance(item, dict)]:
        reason += f"; nor does anything under {listed(inner, 5)}"
    if any(part.path == QUANTIZED for part in objects):
        reason += ". The weights are quantized, so the class has to quantize itself in the same way"
    return Error(f"{checkpoint.path}{where} does not fit {loader.class_name}: {reason}")
