"""The same handler and client on Ray Serve, in a network namespace with no way out.

It has its turn apart from the others, as an idle Ray takes a tenth of a core from them.
"""

import functools
import pickle
import subprocess
import sys
from pathlib import Path

import tensorferry
from benchmarks.archiver import archive
from benchmarks.peers import callers, measure
from benchmarks.peers.lineup import HANDLERS, RAY
from benchmarks.peers.measure import LOADS, SIZES, WORKS, Load, Work
from benchmarks.timing import Times

Figures = tuple[dict[Work, dict[str, Times]], dict[Load, dict[str, float]]]

_WARMUP_CALLS = 300


def figures(folder: Path) -> Figures:
    """Latency and throughput. Both are empty where no namespace can be made."""
    offline, result = Path(__file__).parents[2] / "scripts" / "offline.sh", folder / "ray.pickle"
    subprocess.run([offline, sys.executable, "-m", __name__, result], check=True)
    found: Figures = pickle.loads(result.read_bytes()) if result.exists() else ({}, {})
    return found


def _measure(folder: Path) -> Figures:
    with (
        tensorferry.serve(archive(folder, "ramp", HANDLERS / "ramp.py"), engine="ray") as server,
        server.client() as client,
    ):
        contender = {RAY: functools.partial(callers.ours, client)}
        with contender[RAY](1024) as call:
            for _ in range(_WARMUP_CALLS):
                call(measure.request("echo", 1024))
        times = {work: measure.latency(contender, work) for work in WORKS}
        return times, {load: measure.rates(contender, SIZES[load[0]], load[1]) for load in LOADS}


if __name__ == "__main__":
    result = Path(sys.argv[1])
    result.write_bytes(pickle.dumps(_measure(result.parent)))
