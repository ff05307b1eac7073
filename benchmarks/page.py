"""Writes figures into docs/performance.md."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.timing import verdict

DOCS = Path(__file__).parents[1] / "docs"


class Target(NamedTuple):
    claim: str
    figure: str
    is_met: bool


def figure(milliseconds: float) -> str:
    return f"{milliseconds:.{2 if milliseconds < 10 else 1 if milliseconds < 100 else 0}f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def show(text: str, targets: Iterable[Target]) -> list[Target]:
    """Prints both, and gives the targets that are missed."""
    print(f"\n{text}\n", flush=True)
    return [target for target in targets if not verdict(*target)]


def write_section(
    name: str, text: str, targets: Iterable[Target] = (), *, shows_misses: bool = False
) -> bool:
    """Replace what stands between <!-- name --> and <!-- /name -->. True if no target is missed.

    The misses are listed under it, unless the text `shows_misses` itself.
    """
    targets = list(targets)
    missed = show(text, targets)
    if targets:
        text += f"\n\nTargets met: {len(targets) - len(missed)} of {len(targets)}."
    if missed and not shows_misses:
        text += " **Missed:**\n" + "".join(f"\n- {t.claim}: {t.figure}" for t in missed)
    page = DOCS / "performance.md"
    marked = re.compile(rf"(<!-- {name} -->).*(<!-- /{name} -->)", re.DOTALL)
    written, count = marked.subn(lambda m: f"{m[1]}\n{text}\n{m[2]}", page.read_text())
    if not count:
        raise LookupError(f"{page} has no place marked <!-- {name} -->")
    page.write_text(written)
    return not missed
