"""Measures tensorferry beside other servers, and writes the tables of docs/performance.md."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.peers import batching, load, many, neighbour, on_ray, scaling, sections, startup
from benchmarks.peers.lineup import Lineup
from benchmarks.peers.measure import SIZES
from benchmarks.peers.plan import Plan

# Each shows its figures, and says whether its targets are met. The first five come before
# the lineup has started any server, as those would take CPU from them. So does a JVM, once started.
SECTIONS: dict[str, Callable[[Lineup, Plan], bool]] = {
    "ray": lambda lineup, plan: on_ray.section(),
    "startup": lambda lineup, plan: startup.section(lineup.folder / "startup"),
    "many": lambda lineup, plan: many.section(lineup.folder / "many"),
    "batching": batching.section,
    "scaling": scaling.section,
    "latency": sections.latency,
    "throughput": load.throughput,
    "cpu": load.cpu,
    "triton": sections.triton,
    "tls": sections.tls,
    "front": load.front,
    "neighbour": neighbour.section,
    "torchserve": sections.torchserve,
    "stub": sections.stub,
}
_ONLY_WHOLE = {"ray", "startup", "many"}
_SIZE_FLAGS = {name.replace(" ", ""): name for name in SIZES}


def _arguments() -> tuple[list[str], Plan]:
    parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
    about = f"any of {', '.join(SECTIONS)}; by default all but ray, or with --quick, latency"
    parser.add_argument("sections", nargs="*", help=about)
    about = "fewer calls and only the best peers; writes nothing"
    parser.add_argument("--quick", action="store_true", help=about)
    about = "only these sizes, in latency, cpu, triton, tls and stub; writes nothing"
    parser.add_argument("--sizes", nargs="+", choices=_SIZE_FLAGS, default=_SIZE_FLAGS, help=about)
    given = parser.parse_args()
    plan = Plan(given.quick, [name for flag, name in _SIZE_FLAGS.items() if flag in given.sizes])
    possible = [name for name in SECTIONS if plan.is_whole or name not in _ONLY_WHOLE]
    if unknown := set(given.sections) - set(possible):
        parser.error(f"cannot run {', '.join(unknown)}; choose from {', '.join(possible)}")
    default = plan.either([name for name in possible if name != "ray"], ["latency"])
    return given.sections or default, plan


def main(names: list[str], plan: Plan) -> str | None:
    """What went wrong, if anything."""
    missed = []
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        lineup = Lineup(Path(scratch), stack)
        for name in filter(names.__contains__, SECTIONS):
            started = time.monotonic()
            if not SECTIONS[name](lineup, plan):
                missed.append(name)
            print(f"The section {name} took {time.monotonic() - started:.0f} s.", flush=True)
    return f"Targets were missed in: {', '.join(missed)}." if missed else None


if __name__ == "__main__":
    # The tests' settings would change our server's garbage collector, and slow the JVM.
    if {"TENSORFERRY_BRIEF", "JAVA_TOOL_OPTIONS"} & set(os.environ):
        print("Unset TENSORFERRY_BRIEF and JAVA_TOOL_OPTIONS for figures to keep.", file=sys.stderr)
    sys.exit(main(*_arguments()))
