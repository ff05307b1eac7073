"""The same handler and client on Ray Serve, beside bare Ray and stock TorchServe.

Usage: scripts/offline.sh python -m benchmarks.peers.on_ray [COMMIT]

With a COMMIT, it also measures the server of that commit, and compares the two. The Rays run one
after the other, as an idle one takes a tenth of a core. Each takes turns with TorchServe.
"""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

import tensorferry
from benchmarks.archiver import archive
from benchmarks.page import Target, figure, write_section
from benchmarks.peers import callers, measure, report
from benchmarks.peers.lineup import FLOOR, HANDLERS, Lineup
from benchmarks.peers.measure import SIZES, Connect, Load, Work
from benchmarks.timing import Times, verdict

_ROOT = Path(__file__).parents[2]
_OURS = "tensorferry on Ray"
_BY_GRPC = "tensorferry on Ray, gRPC"
_FASTEST = {"RAY_SERVE_ENABLE_HA_PROXY": "1", "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1"}
_FASTEST["RAY_worker_niceness"] = "0"
_BARE = {"Bare Ray, HTTP": {}, "Bare Ray, HTTP, fastest settings": _FASTEST}
_PORT = 7000  # the namespace is its own
_KEY = "the-benchmarks-key"
_WARMUP_CALLS = 300
_SMALL = "reply", "1 KB"
_LARGE = "reply", "64 MiB"
_LOADS = [("1 KB", count) for count in (1, 8, 32)]


def section() -> bool:
    offline = [str(_ROOT / "scripts" / "offline.sh"), sys.executable, "-m", __name__]
    return subprocess.run(offline).returncode == 0


class _Figures:
    def __init__(self, torchserve: Connect) -> None:
        self._torchserve = torchserve
        self.times: dict[Work, dict[str, Times]] = {work: {} for work in measure.WORKS}
        self.rates: dict[Load, dict[str, float]] = {load: {} for load in _LOADS}
        self.beside: dict[str, Times] = {}  # TorchServe's small call, in the turns of each

    def add(self, contenders: Mapping[str, Connect]) -> None:
        for connect in contenders.values():
            measure.warm_up(connect, _WARMUP_CALLS)
        for work, times in self.times.items():
            stock = {FLOOR: self._torchserve} if work == _SMALL else {}
            found = measure.latency({**contenders, **stock}, work, large_rounds=3)
            times |= {name: found[name] for name in contenders}
            self.beside |= {name: found[FLOOR] for name in contenders if stock}
        for (size, count), rates in self.rates.items():
            rates |= measure.rates(contenders, SIZES[size], count)

    def tables(self) -> str:
        stock = figure(self.beside[_OURS].median)
        tables = [report.latency_tables(self.times), report.rate_table(self.rates)]
        return "\n\n".join([*tables, f"`Predictions` of 1 KB on stock TorchServe took {stock} ms."])

    def targets(self) -> list[Target]:
        ratio = self.times[_SMALL][_OURS].median / self.beside[_OURS].median
        alone, *more = (rates[_OURS] for rates in self.rates.values())
        gain = min(more) / alone
        return [
            Target("1 KB, against TorchServe's bare bytes, at most 2", f"{ratio:.2f}", ratio <= 2),
            Target("Throughput with more callers, against one, over 1", f"{gain:.2f}", gain > 1),
        ]

    def targets_against(self, earlier: str) -> list[Target]:
        ours, theirs = (max(r[name] for r in self.rates.values()) for name in (_OURS, earlier))
        gain = ours / theirs
        share = self.times[_LARGE][_OURS].median / self.times[_LARGE][earlier].median
        return [
            Target(f"Best throughput, against {earlier}, at least 10", f"{gain:.1f}", gain >= 10),
            Target(f"A 64 MiB reply, against {earlier}, at most 0.5", f"{share:.2f}", share <= 0.5),
        ]


@contextlib.contextmanager
def _running(arguments: Sequence[object], variables: Mapping[str, str]) -> Iterator[None]:
    """A Python program, from when it says that it is ready."""
    command = [sys.executable, *map(str, arguments)]
    environment = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0", **variables}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment) as process,
    ):
        assert process.stdout
        if not any(line.startswith(b"Ready") for line in process.stdout):
            log.seek(0)
            sys.exit(f"a server has not started:\n{log.read()}")
        try:
            yield
        finally:
            tree = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
            process.wait()
            for each in tree:
                with contextlib.suppress(psutil.Error):
                    each.kill()
            psutil.wait_procs(tree, 5)


@contextlib.contextmanager
def _ours(
    source: Path, folder: Path, clients: Mapping[str, bool | None]
) -> Iterator[dict[str, Connect]]:
    """`clients` has each one's `direct`."""
    serve = ["-m", "tensorferry", "serve", folder / "ramp-1.0.mar", "--engine=ray"]
    variables = {"PYTHONPATH": str(source), "TENSORFERRY_KEY": _KEY, "TMPDIR": str(folder)}
    with _running([*serve, f"--port={_PORT}"], variables), contextlib.ExitStack() as stack:
        connect = functools.partial(tensorferry.Client, f"127.0.0.1:{_PORT}", token=_KEY)
        yield {
            name: functools.partial(callers.ours, stack.enter_context(connect(direct=direct)))
            for name, direct in clients.items()
        }


def _measure(folder: Path, stack: contextlib.ExitStack, commit: str | None) -> bool:
    (folder / "stock").mkdir()
    figures = _Figures(Lineup(folder / "stock", stack).contenders([FLOOR])[FLOOR])
    archive(folder, "ramp", HANDLERS / "ramp.py")
    with _ours(_ROOT / "src", folder, {_OURS: None, _BY_GRPC: False}) as contenders:
        figures.add(contenders)
    for name, variables in _BARE.items():
        script = Path(__file__).with_name("servers") / "ray_server.py"
        with _running([script, _PORT, folder / "ray"], variables):
            figures.add({name: functools.partial(callers.mosec, _PORT)})  # which is plain HTTP
    is_met = write_section("ray", figures.tables(), figures.targets())
    if commit is None:
        return is_met
    files = subprocess.check_output(["git", "archive", commit], cwd=_ROOT)
    subprocess.run(["tar", "x", "-C", folder], input=files, check=True)
    with _ours(folder / "src", folder, {commit: None}) as contenders:
        figures.add(contenders)
    print(f"\n{figures.tables()}\n")
    return all([is_met, *(verdict(*target) for target in figures.targets_against(commit))])


if __name__ == "__main__":
    if "TENSORFERRY_OFFLINE" not in os.environ:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, contextlib.ExitStack() as held:
        is_met = _measure(Path(scratch), held, next(iter(sys.argv[1:]), None))
    sys.exit(not is_met)
