"""Finds the candidates for a class's weights in a checkpoint, under any keys and prefix."""

from __future__ import annotations

import math
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from tensorferry.files.binary.state_dicts import VERSIONS
from tensorferry.files.binary.unpickler import Foreign, View
from tensorferry.torch_internals import STATE_DICT_METADATA
from tensorferry.wire.trees import children

WHOLE_FILE = "."  # the name of the candidate at the top level of the file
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


class Candidate(NamedTuple):
    place: tuple[Any, ...]  # the keys that lead to a dict
    prefix: str
    entries: dict[str, Any]  # by their names without the prefix
    versions: dict[str, Any]  # the state dict's `_metadata`, also without the prefix
    left_out: list[str]  # the dict's other weights, which lack the prefix

    @property
    def name(self) -> str:
        return ".".join([*map(str, self.place), self.prefix]).rstrip(".") or WHOLE_FILE


def usual_candidate(tree: Any, names: Collection[str]) -> Candidate | None:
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


def likely_candidates(tree: Any, names: Collection[str]) -> list[Candidate]:
    """The candidates that match at least half as many of the names as the best, best first.

    Only loading a candidate shows whether it fits, as a module may rename its older versions' keys.
    """
    found = []
    for place, part in containers_in(tree):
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


def containers_in(tree: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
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


def is_not_a_weight(key: str, item: Any) -> bool:
    """Whether an entry is saved beside the weights but is none, such as an optimizer's state."""
    is_torchs_own = "._" in f".{key}"  # as _extra_state and _packed_params are
    return is_metric(key, item) or not (is_torchs_own or isinstance(item, (View, torch.Tensor)))


def is_metric(key: str, item: Any) -> bool:
    """Whether an entry is a score or a counter that training saved as a tensor."""
    if not isinstance(item, (View, torch.Tensor)) or math.prod(item.shape) != 1:
        return False
    return bool(_METRIC_WORDS.search(key)) and not _WEIGHT_WORDS.search(key)


def _uncompiled(candidate: Candidate, names: Collection[str]) -> Candidate:
    """Remove torch.compile's `_orig_mod` from the keys, unless the class's own keys have it."""
    entries = {_COMPILED.sub("", key): item for key, item in candidate.entries.items()}
    if len(entries) < len(candidate.entries) or any(map(_COMPILED.search, names)):
        return candidate
    versions = {_COMPILED.sub("", path): version for path, version in candidate.versions.items()}
    return candidate._replace(entries=entries, versions=versions)


def _candidate(place: tuple[Any, ...], state: Mapping[Any, Any], prefix: str) -> Candidate:
    keys = [key for key in state if isinstance(key, str) and key != VERSIONS]
    taken = {key: state[key] for key in keys if key.startswith(prefix)}
    entries = {key.removeprefix(prefix): item for key, item in taken.items()}
    versions = getattr(state, STATE_DICT_METADATA, None) or state.get(VERSIONS) or {}
    left_out = [key for key in keys if key not in taken and not is_not_a_weight(key, state[key])]
    return Candidate(place, prefix, entries, _versions_under(prefix, versions), left_out)


def _versions_under(prefix: str, versions: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata under a prefix. Its keys are module paths, which have no final dot."""
    return {
        path[len(prefix) :]: version
        for path, version in versions.items()
        if f"{path}.".startswith(prefix)
    }
