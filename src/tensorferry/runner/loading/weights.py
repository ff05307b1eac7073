"""Fills a class from a checkpoint, with the one reading of the file that fits it."""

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
from tensorferry.runner.loading.readings import (
    WHOLE_FILE,
    Reading,
    is_bystander,
    is_record,
    likely_readings,
    parts_of,
    usual_reading,
)
from tensorferry.runner.loading.untrained import same_values

_CHOOSE = "with --weights-key or weights_key="


class Filled(NamedTuple):
    model: torch.nn.Module
    state: dict[str, Any]  # what it was filled with, in storable form
    note: str  # for the user, if the choice was not obvious


class _Fit(NamedTuple):
    reading: Reading
    state: dict[str, Any]


class _Trials:
    """Loads each reading into a new model, as one that fails may leave a part of itself behind."""

    def __init__(self, build: Callable[[], torch.nn.Module]) -> None:
        self._build = build
        self._model: torch.nn.Module | None = build()
        self._latest: Reading | None = None
        self.class_name = type(self._model).__name__
        self.names = set(self._model.state_dict())
        self.fits: list[_Fit] = []
        self.misfits: list[tuple[Reading, str]] = []

    def run(self, reading: Reading) -> None:
        try:
            self.fits.append(_Fit(reading, self._load(reading)))
        except Error as error:
            self.misfits.append((reading, str(error)))

    def model_with(self, reading: Reading) -> torch.nn.Module:
        if self._latest is not reading:
            self._load(reading)
        assert self._model is not None
        return self._model

    def _load(self, reading: Reading) -> dict[str, Any]:
        if self._model is None or self._latest is not None:
            self._model = None  # so that there are never two in memory
            self._model = self._build()
        self._latest = reading
        return _fill(self._model, reading)


def fill(build: Callable[[], torch.nn.Module], checkpoint: Checkpoint, key: str | None) -> Filled:
    """`key` is the user's choice of a reading, by its name or the start of its name."""
    trials = _Trials(build)
    usual = usual_reading(checkpoint.tree, trials.names)
    readings = likely_readings(checkpoint.tree, trials.names)
    if usual:  # also if it has none of the names, which a class may translate as it loads
        others = [reading for reading in readings if reading.name != usual.name]
        is_likely = len(others) < len(readings)
        readings = [usual, *others] if is_likely else [*others, usual]
    for reading in readings if key is None else _chosen(readings, key, checkpoint):
        trials.run(reading)
    if not trials.fits:
        raise _nothing_fits(checkpoint, trials)

    best = next((fit for fit in trials.fits if fit.reading is usual), trials.fits[0])
    reading = best.reading
    rivals = [fit.reading.name for fit in trials.fits if not _agree(fit, best)]
    # Release 0.1 took the usual reading of such a file, and an upgrade must not change the model.
    is_usual = reading is usual and checkpoint.is_weights_only and not _skipped(best)
    if rivals and not is_usual:
        raise Error(
            f"{checkpoint.path} holds several sets of weights that fit {trials.class_name}: "
            f"{listed(fit.reading.name for fit in trials.fits)}. Choose one {_CHOOSE}"
        )
    # The fit may be by chance: layers beside it have the same names in other sizes, or the prefix
    # is only a part of a layer's name, as in aux_fc.
    siblings = (other for other, _ in trials.misfits if other.place == reading.place)
    has_namesakes = any(trials.names & other.entries.keys() for other in siblings)
    if key is None and reading.left_out and (has_namesakes or reading.prefix.endswith("_")):
        raise Error(
            f"{checkpoint.path} seems to hold a larger model than {trials.class_name}, which fits "
            f"only its part {quoted(reading.name)}. To serve that part, name it {_CHOOSE}"
        )
    note = _note(best, rivals, trials, is_expected=key is not None or reading is usual)
    return Filled(trials.model_with(reading), best.state, note)


def _note(best: _Fit, rivals: list[str], trials: _Trials, *, is_expected: bool) -> str:
    reading = best.reading
    records = sorted(key for key in _skipped(best) if is_record(key, reading.entries[key]))
    if is_expected and not rivals and not records:
        return ""
    left_out = [*reading.left_out, *records]
    note = f"took the weights under {quoted(reading.name)}"
    note += f", and left out {listed(left_out, 3)}" if left_out else ""
    note += f". {listed(rivals)} would fit too; choose {_CHOOSE}" if rivals else ""
    for other, reason in trials.misfits:
        if trials.names & other.entries.keys():  # the user may have meant this one
            return f"{note}. Those under {quoted(other.name)} do not fit: {reason}"
    return note


def _chosen(readings: list[Reading], key: str, checkpoint: Checkpoint) -> list[Reading]:
    key = key.rstrip(".") or key
    exact = [reading for reading in readings if reading.name == key]
    if chosen := exact or [reading for reading in readings if reading.name.startswith(f"{key}.")]:
        return chosen
    names = [reading.name for reading in readings if reading.name != WHOLE_FILE] or [WHOLE_FILE]
    raise Error(
        f"{checkpoint.path} has no weights for this class under {quoted(key)}"
        f"{suggestion(key, names)}; the candidates are {listed(names)}"
    )


def _fill(model: torch.nn.Module, reading: Reading) -> dict[str, Any]:
    """Returns the entries that the model took. Raises `Error` if they do not fit."""
    own = model.state_dict(keep_vars=True)
    stored: dict[str, Any] = {}
    state: OrderedDict[str, Any] = OrderedDict()
    for key, item in reading.entries.items():
        try:
            state[key] = restored(plain := storable(item))
            stored[key] = plain
        except Exception as error:
            if key in own or not is_bystander(key, item):
                raise Error(f"cannot read {quoted(key)}: {causes.summary(error)}") from None
    # A state dict loses its versions when it is copied, and torch's quantized layers would then
    # expect the keys of their first version.
    current = {
        path: {"version": part._version}
        for path, part in model.named_modules()
        if type(part).__module__.startswith("torch.ao.")
    }
    stored[VERSIONS] = storable({**current, **reading.versions})
    vars(state)["_metadata"] = restored(stored[VERSIONS])
    try:
        missing, unused = model.load_state_dict(state, strict=False)
    except KeyError as error:  # as quantized layers report it
        raise Error(f"missing {quoted(error.args[0])}") from None
    except Exception as error:
        raise Error(" ".join(causes.summary(error).split())[:600]) from None
    # safetensors keeps one name for tied weights.
    filled = {id(own[key]) for key in state if torch.is_tensor(own.get(key))}
    missing = [key for key in missing if id(own.get(key)) not in filled]
    surplus = [key for key in unused if not is_bystander(key, state.get(key))]
    if missing or surplus:
        faults = {"missing": ", ".join(missing), "surplus": ", ".join(surplus)}
        raise Error(", ".join(f"{how} {quoted(keys, 300)}" for how, keys in faults.items() if keys))
    return {key: item for key, item in stored.items() if key not in unused}


def _skipped(fit: _Fit) -> Collection[str]:
    return fit.reading.entries.keys() - fit.state.keys()


def _agree(one: _Fit, other: _Fit) -> bool:
    states = ({**fit.state, VERSIONS: None} for fit in (one, other))
    return one is other or same_values(*states)


def _nothing_fits(checkpoint: Checkpoint, trials: _Trials) -> Error:
    objects = [part for _, part in parts_of(checkpoint.tree) if type(part) is Foreign]
    for part in objects:
        if part.is_module:
            return pickled_objects(checkpoint.path, part.path)
    if not trials.misfits:
        top = checkpoint.tree
        what = f", but a pickled {quoted(top.path)}" if type(top) is Foreign else ""
        return Error(
            f"{checkpoint.path} holds no state dict with the keys of {trials.class_name}{what}"
        )
    reading, reason = trials.misfits[0]
    where = f" under {quoted(reading.name)}" if reading.name != WHOLE_FILE else ""
    if inner := [key for key, item in reading.entries.items() if isinstance(item, dict)]:
        reason += f"; nor does anything under {listed(inner, 5)}"
    if any(part.path == QUANTIZED for part in objects):
        reason += ". The weights are quantized, so the class has to quantize itself in the same way"
    return Error(f"{checkpoint.path}{where} does not fit {trials.class_name}: {reason}")
