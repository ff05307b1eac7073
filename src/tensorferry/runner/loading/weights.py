"""Loads a checkpoint's weights into a class.

The weights may be under any keys and any prefix. Each such place is a candidate, and the one that
fits the class is chosen.
"""

from __future__ import annotations

import math
import re
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from tensorferry.errors import Error, listed, quoted, suggestion
from tensorferry.files.binary.state_dicts import VERSIONS, restored, storable
from tensorferry.files.binary.unpickler import QUANTIZED, Foreign, View
from tensorferry.files.checkpoints import Checkpoint, pickled_objects
from tensorferry.runner import causes
from tensorferry.runner.equality import same_values
from tensorferry.torch_internals import STATE_DICT_METADATA, module_version
from tensorferry.wire.trees import children

_CHOOSE = "with --weights-key or weights_key="

_WHOLE_FILE = "."  # the name of the candidate at the top level of the file
_USUAL_KEYS = ("state_dict", "model_state_dict", "model")  # as training loops save them
_USUAL_PREFIXES = ("module.", "_orig_mod.")  # from DataParallel and torch.compile
_SEPARATOR = re.compile(r"[._/:]")
_COMPILED = re.compile(r"\._orig_mod\b")  # follows the name of a submodule that was compiled
# Metrics are recognised by name, because a single number may be a weight, such as a temperature.
_METRIC_WORDS = re.compile(
    r"(?i)(?<![a-z])(loss|acc|accuracy|score|metric|error|f1|auc|m?ap|m?iou|dice|psnr|bleu|wer|ppl"
    r"|top\d|best|val|epoch|step|iter|iteration|lr|seed|n_averaged)s?(?![a-z])"
)
_WEIGHT_WORDS = re.compile(r"(?i)weight|bias|scale|size|\.[a-z_]")


class _Candidate(NamedTuple):
    place: tuple[Any, ...]  # the keys that lead to a dict
    prefix: str
    entries: dict[str, Any]  # by their names without the prefix
    versions: dict[str, Any]  # the state dict's `_metadata`, also without the prefix
    left_out: list[str]  # the dict's other weights, which lack the prefix

    @property
    def name(self) -> str:
        return ".".join([*map(str, self.place), self.prefix]).rstrip(".") or _WHOLE_FILE


class Filled(NamedTuple):
    model: torch.nn.Module
    state: dict[str, Any]  # the weights that were loaded, in storable form
    note: str  # for the user, if the choice was not obvious


class _Fit(NamedTuple):
    candidate: _Candidate
    state: dict[str, Any]


class _Loader:
    """Loads each candidate into a new model, as a failed load may leave some weights behind."""

    def __init__(self, build: Callable[[], torch.nn.Module]) -> None:
        self._build = build
        self._model: torch.nn.Module | None = build()
        self._latest: _Candidate | None = None
        self.class_name = type(self._model).__name__
        self.names = set(self._model.state_dict())
        self.fits: list[_Fit] = []
        self.misfits: list[tuple[_Candidate, str]] = []

    def run(self, candidate: _Candidate) -> None:
        try:
            self.fits.append(_Fit(candidate, self._load(candidate)))
        except Error as error:
            self.misfits.append((candidate, str(error)))

    def model_with(self, candidate: _Candidate) -> torch.nn.Module:
        if self._latest is not candidate:
            self._load(candidate)
        assert self._model is not None
        return self._model

    def _load(self, candidate: _Candidate) -> dict[str, Any]:
        if self._model is None or self._latest is not None:
            self._model = None  # so that there are never two in memory
            self._model = self._build()
        self._latest = candidate
        return _fill(self._model, candidate)


def fill(build: Callable[[], torch.nn.Module], checkpoint: Checkpoint, key: str | None) -> Filled:
    """`key` is the user's choice of a candidate: its name, or the start of its name."""
    loader = _Loader(build)
    usual = _usual_candidate(checkpoint.tree, loader.names)
    candidates = _likely_candidates(checkpoint.tree, loader.names)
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
    # Such a file loads its usual candidate even if others fit, as archives of 0.1 rely on that.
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
    metrics = sorted(key for key in _skipped(best) if _is_metric(key, candidate.entries[key]))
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


def _chosen(candidates: list[_Candidate], key: str, checkpoint: Checkpoint) -> list[_Candidate]:
    key = key.rstrip(".") or key
    exact = [candidate for candidate in candidates if candidate.name == key]
    under = [candidate for candidate in candidates if candidate.name.startswith(f"{key}.")]
    if exact or under:
        return exact or under
    names = [candidate.name for candidate in candidates if candidate.name != _WHOLE_FILE]
    names = names or [_WHOLE_FILE]
    raise Error(
        f"{checkpoint.path} has no weights for this class under {quoted(key)}"
        f"{suggestion(key, names)}; the candidates are {listed(names)}"
    )


def _fill(model: torch.nn.Module, candidate: _Candidate) -> dict[str, Any]:
    """Returns the entries that the model took. Raises `Error` if they do not fit."""
    own = model.state_dict(keep_vars=True)
    stored: dict[str, Any] = {}
    state: OrderedDict[str, Any] = OrderedDict()
    for key, item in candidate.entries.items():
        try:
            state[key] = restored(plain := storable(item))
            stored[key] = plain
        except Exception as error:
            if key in own or not _is_not_a_weight(key, item):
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
    surplus = [key for key in unused if not _is_not_a_weight(key, state.get(key))]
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
    objects = [part for _, part in _containers_in(checkpoint.tree) if type(part) is Foreign]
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
    where = f" under {quoted(candidate.name)}" if candidate.name != _WHOLE_FILE else ""
    if inner := [key for key, item in candidate.entries.items() if isinstance(item, dict)]:
        reason += f"; nor does anything under {listed(inner, 5)}"
    if any(part.path == QUANTIZED for part in objects):
        reason += ". The weights are quantized, so the class has to quantize itself in the same way"
    return Error(f"{checkpoint.path}{where} does not fit {loader.class_name}: {reason}")


def _usual_candidate(tree: Any, names: Collection[str]) -> _Candidate | None:
    """The candidate where training loops usually save. `names` are the class's state_dict keys."""
    if not isinstance(tree, Mapping):
        return None
    place = next(((key,) for key in _USUAL_KEYS if isinstance(tree.get(key), Mapping)), ())
    candidate = _candidate(place, tree[place[0]] if place else tree, "")
    for prefix in _USUAL_PREFIXES:
        entries = candidate.entries
        if entries.keys().isdisjoint(names) and any(key.startswith(prefix) for key in entries):
            candidate = candidate._replace(
                prefix=candidate.prefix + prefix,
                entries={key.removeprefix(prefix): item for key, item in entries.items()},
                versions=_versions_under(prefix, candidate.versions),
            )
    return _uncompiled(candidate, names)


def _likely_candidates(tree: Any, names: Collection[str]) -> list[_Candidate]:
    """The candidates that match at least half as many of the names as the best, best first.

    Only loading a candidate shows whether it fits, as a module may rename its older versions' keys.
    """
    found = []
    for place, part in _containers_in(tree):
        keys = [key for key in part if isinstance(key, str)] if isinstance(part, Mapping) else []
        prefixes = Counter(
            key[:end]
            for key in keys
            for end in (0, *(match.end() for match in _SEPARATOR.finditer(key)))
            if key[end:] in names or _COMPILED.sub("", key[end:]) in names
        )
        found += [(count, place, part, prefix) for prefix, count in prefixes.items()]
    found.sort(key=lambda item: -item[0])
    likely = (_candidate(*item[1:]) for item in found if 2 * item[0] >= found[0][0])
    return [_uncompiled(candidate, names) for candidate in likely]


def _containers_in(tree: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield the containers and objects in a checkpoint, outer ones first. Cycles are allowed."""
    waiting: deque[tuple[tuple[Any, ...], Any]] = deque([((), tree)])
    seen = set()
    while waiting:
        place, part = waiting.popleft()
        if type(part) is Foreign and part.contents:
            part = part.contents
        yield place, part
        if id(part) not in seen:
            seen.add(id(part))
            waiting += [
                ((*place, key), item)
                for key, item in children(part)
                if isinstance(item, (Mapping, list, tuple, Foreign))
            ]


def _is_not_a_weight(key: str, item: Any) -> bool:
    """Whether an entry is saved beside the weights but is none, such as an optimizer's state."""
    is_torchs_own = "._" in f".{key}"  # as _extra_state and _packed_params are
    return _is_metric(key, item) or not (is_torchs_own or isinstance(item, (View, torch.Tensor)))


def _is_metric(key: str, item: Any) -> bool:
    """Whether an entry is a score or a counter that training saved as a tensor."""
    if not isinstance(item, (View, torch.Tensor)) or math.prod(item.shape) != 1:
        return False
    return bool(_METRIC_WORDS.search(key)) and not _WEIGHT_WORDS.search(key)


def _uncompiled(candidate: _Candidate, names: Collection[str]) -> _Candidate:
    """Remove torch.compile's `_orig_mod` from the keys, unless the class's own keys have it."""
    entries = {_COMPILED.sub("", key): item for key, item in candidate.entries.items()}
    if len(entries) < len(candidate.entries) or any(map(_COMPILED.search, names)):
        return candidate
    versions = {_COMPILED.sub("", path): version for path, version in candidate.versions.items()}
    return candidate._replace(entries=entries, versions=versions)


def _candidate(place: tuple[Any, ...], state: Mapping[Any, Any], prefix: str) -> _Candidate:
    keys = [key for key in state if isinstance(key, str) and key != VERSIONS]
    taken = {key: state[key] for key in keys if key.startswith(prefix)}
    entries = {key.removeprefix(prefix): item for key, item in taken.items()}
    versions = getattr(state, STATE_DICT_METADATA, None) or state.get(VERSIONS) or {}
    left_out = [key for key in keys if key not in taken and not _is_not_a_weight(key, state[key])]
    return _Candidate(place, prefix, entries, _versions_under(prefix, versions), left_out)


def _versions_under(prefix: str, versions: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata under a prefix. Its keys are module paths, which have no final dot."""
    return {
        path[len(prefix) :]: version
        for path, version in versions.items()
        if f"{path}.".startswith(prefix)
    }
