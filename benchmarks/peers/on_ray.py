"""The same handler and client on Ray Serve, in a network namespace with no way out.

It has its turn apart from the others, as an idle Ray takes a tenth of a core from them.
"""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import tensorferry
from benchmarks.archiver import archive
from benchmarks.page import write_section
from benchmarks.peers import callers, measure, report
from benchmarks.peers.lineup import HANDLERS
from benchmarks.peers.measure import LOADS, SIZES, WORKS

_RAY = "tensorferry on Ray Serve"
_WARMUP_CALLS = 300


def section() -> bool:
    """It has no target."""
    offline = Path(__file__).parents[2] / "scripts" / "offline.sh"
    subprocess.run([offline, sys.executable, "-m", __name__], check=True)
    return True


def _measure(folder: Path) -> None:
    with (
        tensorferry.serve(archive(folder, "ramp", HANDLERS / "ramp.py"), engine="ray") as server,
        server.client() as client,
    ):
        contender = {_RAY: functools.partial(callers.ours, client)}
        measure.warm_up(contender[_RAY], _WARMUP_CALLS)
        times = {work: measure.latency(contender, work) for work in WORKS}
        rates = {load: measure.rates(contender, SIZES[load[0]], load[1]) for load in LOADS}
    write_section("ray", f"{report.latency_tables(times)}\n\n{report.rate_table(rates)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        _measure(Path(scratch))
