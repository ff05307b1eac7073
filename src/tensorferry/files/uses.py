"""Which models an archive calls, by its setting `uses`."""

from __future__ import annotations

import graphlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tensorferry.errors import Error, printable


def uses_of(config: Mapping[str, Any]) -> tuple[str, ...]:
    """A worker checks the setting's form, and says what is wrong with it."""
    section = config.get("tensorferry")
    names = section.get("uses") if isinstance(section, dict) else None
    return tuple(map(str, names)) if isinstance(names, list) else ()


def check_uses(versions: Iterable[tuple[str, Collection[str]]]) -> None:
    """Refuse a missing model or a circle. Each of `versions` is a name, and what it uses."""
    graph: dict[str, list[str]] = {}
    for name, used in versions:
        graph.setdefault(name, []).extend(used)
    for name, used in graph.items():
        if missing := next((each for each in used if each not in graph), None):
            text = f'model "{name}" uses the model "{missing}", which has to be served with it'
            raise Error(printable(text))
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        circle = " uses ".join(f'"{name}"' for name in reversed(error.args[1]))
        raise Error(printable(f"models cannot call each other in a circle: {circle}")) from None
