"""The places in a checkpoint where a class's weights may be: under any keys, behind any prefix."""

from __future__ import annotations

import math
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from tensorferry.files.binary.state_dicts import VERSIONS
from tensorferry.files.binary.unpickler import Foreign, View
from tensorferry.wire.trees import children

WHOLE_FILE = "."  # the name of the reading that is the whole file
_USUAL_KEYS = ("state_dict", "model_state_dict", "model")  # as training loops save them
_USUAL_PREFIXES = ("module.", "_orig_mod.")  # from DataParallel and torch.compile
_SEPARATOR = re.compile(r"[._/:]")
_COMPILED = re.compile(r"\._orig_mod\b")  # follows the name of a submodule that was compiled
# By name, as a lone number may be a weight too, such as a temperature.
_RECORD_WORDS = re.compile(
    r"(?i)(?<![a-z])(loss|acc|accuracy|score|metric|error|f1|auc|m?ap|m?iou|dice|psnr|bleu|wer|ppl"
    r"|top\d|best|val|epoch|step|iter|iteration|lr|seed|n_averaged)s?(?![a-z])"
)
_WEIGHT_WORDS = re.compile(r"(?i)weight|bias|scale|size|\.[a-z_]")


class Reading(NamedTuple):
    place: tuple[Any, ...]  # the keys that lead to a dict
    prefix: str
    entries: dict[str, Any]  # by their names without the prefix
    versions: dict[str, Any]  # a state dict's `_metadata`, likewise
    left_out: list[str]  # the dict's other weights, which lack the prefix

    @property
    def name(self) -> str:
        return ".".join([*map(str, self.place), self.prefix]).rstrip(".") or WHOLE_FILE


def usual_reading(tree: Any, names: Collection[str]) -> Reading | None:
    """The one that training loops most often mean. `names` are the keys of the class's state."""
    if not isinstance(tree, Mapping):
        return None
    place = next(((key,) for key in _USUAL_KEYS if isinstance(tree.get(key), Mapping)), ())
    reading = _reading(place, tree[place[0]] if place else tree, "")
    for prefix in _USUAL_PREFIXES:
        entries = reading.entries
        if entries.keys().isdisjoint(names) and any(key.startswith(prefix) for key in entries):
            reading = reading._replace(
                prefix=reading.prefix + prefix,
                entries={key.removeprefix(prefix): item for key, item in entries.items()},
                versions=_versions_under(prefix, reading.versions),
            )
    return _uncompiled(reading, names)


def likely_readings(tree: Any, names: Collection[str]) -> list[Reading]:
    """Those that have at least half as many of the names as the best, which comes first.

    Only loading one shows whether it fits, as a module may rename the keys of its older versions.
    """
    found = []
    for place, part in parts_of(tree):
        keys = [key for key in part if isinstance(key, str)] if isinstance(part, Mapping) else []
        prefixes = Counter(
            key[:end]
            for key in keys
            for end in (0, *(match.end() for match in _SEPARATOR.finditer(key)))
            if key[end:] in names or _COMPILED.sub("", key[end:]) in names
        )
        found += [(count, place, part, prefix) for prefix, count in prefixes.items()]
    found.sort(key=lambda item: -item[0])
    likely = (_reading(*item[1:]) for item in found if 2 * item[0] >= found[0][0])
    return [_uncompiled(reading, names) for reading in likely]


def parts_of(tree: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Its containers and objects, outer ones first. None is entered twice: one may hold itself."""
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


def is_bystander(key: str, item: Any) -> bool:
    """Such as a score or an optimizer's state, saved in one dict with the weights."""
    is_torchs_own = "._" in f".{key}"  # as _extra_state and _packed_params are
    return is_record(key, item) or not (is_torchs_own or isinstance(item, (View, torch.Tensor)))


def is_record(key: str, item: Any) -> bool:
    """A score or a count that training kept as a tensor."""
    if not isinstance(item, (View, torch.Tensor)) or math.prod(item.shape) != 1:
        return False
    return bool(_RECORD_WORDS.search(key)) and not _WEIGHT_WORDS.search(key)


def _uncompiled(reading: Reading, names: Collection[str]) -> Reading:
    """With the names that its submodules had before torch.compile, unless the class compiles."""
    entries = {_COMPILED.sub("", key): item for key, item in reading.entries.items()}
    if len(entries) < len(reading.entries) or any(map(_COMPILED.search, names)):
        return reading
    versions = {_COMPILED.sub("", path): version for path, version in reading.versions.items()}
    return reading._replace(entries=entries, versions=versions)


def _reading(place: tuple[Any, ...], state: Mapping[Any, Any], prefix: str) -> Reading:
    keys = [key for key in state if isinstance(key, str) and key != VERSIONS]
    taken = {key: state[key] for key in keys if key.startswith(prefix)}
    entries = {key.removeprefix(prefix): item for key, item in taken.items()}
    versions = getattr(state, "_metadata", None) or state.get(VERSIONS) or {}
    left_out = [key for key in keys if key not in taken and not is_bystander(key, state[key])]
    return Reading(place, prefix, entries, _versions_under(prefix, versions), left_out)


def _versions_under(prefix: str, versions: Mapping[str, Any]) -> dict[str, Any]:
    """They are listed by each module's path, which has no dot at its end."""
    return {
        path[len(prefix) :]: version
        for path, version in versions.items()
        if f"{path}.".startswith(prefix)
    }
