"""The batching verdicts, and their stored form.

A verdict is read only if the facts beside it match, and one of those is the examination's version.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tensorferry.runner.batching.plan import Layout, Padding, Plan, TensorLayout


class Verdict(NamedTuple):
    """Whether and how the requests of one form may be batched."""

    text: str
    plan: Plan | None = None  # None if such requests run alone
    sizes: dict[str, Any] | None = None  # those that have been examined, from `Sizes.to_plain`


def to_plain(verdicts: Sequence[Verdict], batch_size: int, facts: Mapping[str, Any]) -> Any:
    """`facts` are what else the verdicts depend on: versions, the kind of device, settings."""
    plain = [
        {"text": text, **(_plan_to_plain(plan) if plan else {}), "sizes": sizes}
        for text, plan, sizes in verdicts
    ]
    return {**facts, "batch_size": batch_size, "verdicts": plain}


def stored(path: Path, batch_size: int, facts: Mapping[str, Any]) -> list[Verdict] | str:
    """The verdicts in the file if they apply to this worker, or else the reason why not."""
    if not path.exists():
        return "the archive holds no verdict"
    plain = json.loads(path.read_bytes())
    for name, here in facts.items():
        if plain.get(name) != here:
            return f"the archive's verdict is for another {name}"
    if plain["batch_size"] < batch_size:
        return "the archive's verdict is for a smaller batch size"
    return [
        Verdict(each["text"], _plan_from_plain(each) if "axes" in each else None, each["sizes"])
        for each in plain["verdicts"]
    ]


def _plan_to_plain(plan: Plan) -> dict[str, Any]:
    padding = plan.padding and [plan.padding.axis, list(plan.padding.fills.items())]
    return {
        "rows": plan.max_rows,
        "axes": list(plan.axes.items()),
        "padding": padding,
        "layout": _layout_to_plain(plan.layout),
        "masks": list(plan.masks),
    }


def _plan_from_plain(plain: Mapping[str, Any]) -> Plan:
    def by_path(pairs: list[Any]) -> dict[Any, Any]:
        return {tuple(path): item for path, item in pairs}

    padding = plain["padding"] and Padding(plain["padding"][0], by_path(plain["padding"][1]))
    layout, masks = _layout_from_plain(plain["layout"]), frozenset(map(tuple, plain["masks"]))
    return Plan(by_path(plain["axes"]), padding, layout, plain["rows"], masks)


def _layout_to_plain(layout: Layout) -> Any:
    if isinstance(layout, dict):  # as pairs, because JSON allows only strings as keys
        return [[key, _layout_to_plain(part)] for key, part in layout.items()]
    return layout._asdict() if isinstance(layout, TensorLayout) else layout


def _layout_from_plain(plain: Any) -> Any:
    if isinstance(plain, list):
        return {key: _layout_from_plain(part) for key, part in plain}
    if isinstance(plain, dict):
        return TensorLayout(plain["rank"], plain["rows"], tuple(plain["lengths"]))
    return plain
