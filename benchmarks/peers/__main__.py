"""Usage: python -m benchmarks.peers [SECTION...]

The sections are: {}. Without a name, all but ray run.
"""

from __future__ import annotations

import contextlib
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.peers import many, on_ray, sections, startup
from benchmarks.peers.lineup import Lineup

# Each shows its figures, and says whether its targets are met. The first three come before
# the lineup has started any server, as those would take CPU from them.
SECTIONS: dict[str, Callable[[Lineup], bool]] = {
    "ray": lambda lineup: on_ray.section(),
    "startup": lambda lineup: startup.section(lineup.folder / "startup"),
    "many": lambda lineup: many.section(lineup.folder / "many"),
    "latency": sections.latency,
    "stub": sections.stub,
    "pauses": sections.pauses,
    "throughput": sections.throughput,
    "profile": sections.profile,
    "scaling": sections.scaling,
}


def main(names: list[str]) -> str | None:
    """What went wrong, if anything."""
    if set(names) - set(SECTIONS):
        return __doc__.format(", ".join(SECTIONS))
    missed = []
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        lineup = Lineup(Path(scratch), stack)
        for name in filter(names.__contains__, SECTIONS):
            started = time.monotonic()
            if not SECTIONS[name](lineup):
                missed.append(name)
            print(f"The section {name} took {time.monotonic() - started:.0f} s.", flush=True)
    return f"Targets were missed in: {', '.join(missed)}." if missed else None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or [name for name in SECTIONS if name != "ray"]))
