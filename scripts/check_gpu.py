"""Runs the GPU tests and the GPU benchmark within eight minutes, and writes a report.

It uses the Python that runs it, with that Python's torch, and needs neither Java nor a network.
"""

from __future__ import annotations

import argparse
import contextlib
import datetime
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOTAL_S = 470
BENCHMARK_S = 150
MISSED_TARGET = 3  # the benchmark's exit status; a crash gives 1

# By the name to import.
PACKAGES = {
    "torch": "torch",
    "numpy": "numpy",
    "grpc": "grpcio",
    "uvloop": "uvloop",
    "uvicorn": "uvicorn",
    "httptools": "httptools",
    "starlette": "starlette",
    "python_multipart": "python-multipart",
    "prometheus_client": "prometheus-client",
    "anyio": "anyio",  # starlette needs it, and wheels are installed without their requirements
    "idna": "idna",  # anyio needs it
    "click": "click",  # uvicorn needs these two
    "h11": "h11",
    "cloudpickle": "cloudpickle",
    "packaging": "packaging",
    "PIL": "pillow",
    "psutil": "psutil",
    "rich": "rich",
    "yaml": "pyyaml",
    "pytest": "pytest",
    "hypothesis": "hypothesis",
    "xdist": "pytest-xdist",
    "ts": "torchserve",
    "model_archiver": "torch-model-archiver",
}
FIND_MISSING = """
import importlib.util, sys
print(*(name for name in sys.argv[1:] if not importlib.util.find_spec(name)))
"""
DESCRIBE = """
import os, platform, sys, torch
print(f"Python {platform.python_version()}, torch {torch.__version__}, {os.cpu_count()} cores")
for number in range(torch.cuda.device_count()):
    gpu = torch.cuda.get_device_properties(number)
    print(f"GPU {number}: {gpu.name}, {gpu.total_memory >> 20} MiB, CUDA {torch.version.cuda}")
if not torch.cuda.is_available():
    print("torch finds no CUDA device")
    sys.exit("--rehearse" not in sys.argv)
"""


class Report:
    """Written after each step, so that a run that is cut short leaves what it had."""

    def __init__(self, path: Path, *, is_rehearsal: bool = False) -> None:
        self.path = path
        self.failed = list[str]()
        self.missed = list[str]()
        self._is_rehearsal = is_rehearsal
        title = "Rehearsal on the CPU" if is_rehearsal else "GPU report"
        now = datetime.datetime.now(datetime.timezone.utc)
        self._text = f"# {title}, {now:%Y-%m-%d %H:%M} UTC\n"
        path.parent.mkdir(parents=True, exist_ok=True)

    def step(
        self, title: str, arguments: list[str], seconds: float, *, is_benchmark: bool = False
    ) -> bool:
        print(f"{title} ...", flush=True)
        started = time.monotonic()
        status, output = python(arguments, seconds)
        if status == 0:
            outcome = "ran" if self._is_rehearsal else "passed"
        elif status == MISSED_TARGET and is_benchmark:
            outcome = "missed a target"
            self.missed.append(title)
        else:
            outcome = "ran out of time" if status is None else "failed"
            self.failed.append(title)
        body = output if is_benchmark else f"```text\n{output}\n```"
        self.add(f"## {title}: {outcome}, {time.monotonic() - started:.0f} s\n\n{body}")
        return status == 0

    def conclude(self) -> None:
        lists = {"Failed": self.failed, "Missed a target": self.missed}
        lines = [f"{what}: {', '.join(titles)}." for what, titles in lists.items() if titles]
        if self._is_rehearsal:
            lines.append("This was a rehearsal, which says nothing about a GPU.")
        elif not self.failed:
            lines.append("Every test passed." if self.missed else "All passed.")
        self.add(" ".join(lines))

    def add(self, text: str) -> None:
        print(text, end="\n\n", flush=True)
        self._text += f"\n{text}\n"
        self.path.write_text(self._text)


def python(arguments: list[str], seconds: float) -> tuple[int | None, str]:
    """Its exit status, which is None if it ran out of time, and its output."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=ROOT,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            status = process.wait(max(seconds, 0))
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its workers and compilers
            process.wait()
        output.seek(0)
        return status, output.read().strip()


def prepare(wheels: Path | None, site: Path) -> None:
    """The wheels go into a folder of their own, so the machine's Python stays as it is."""
    if wheels:
        files = sorted(map(str, wheels.resolve().glob("*.whl")))
        install = ["-m", "pip", "install", "--no-index", "--no-deps", f"--target={site}", *files]
        status, output = python(install, 60) if files else (1, f"{wheels} holds no .whl file")
        if status != 0:
            sys.exit(output)
    path = [str(ROOT / "src"), str(site), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    _, output = python(["-c", FIND_MISSING, *PACKAGES], 30)
    if missing := [package for name, package in PACKAGES.items() if name in output.split()]:
        sys.exit(
            f"{sys.executable} lacks {', '.join(missing)}. Install that, or give a folder of "
            "wheels with --wheels or WHEELS=; see docs/development.md"
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, help="a folder of wheels that this Python lacks")
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-report.md")
    parser.add_argument("--rehearse", action="store_true", help="run what the CPU can, as a trial")
    options = parser.parse_args()
    end = time.monotonic() + TOTAL_S

    with tempfile.TemporaryDirectory() as site:
        prepare(options.wheels, Path(site))
        report = Report(options.report, is_rehearsal=options.rehearse)
        flags = ["--rehearse"] if options.rehearse else []
        if not report.step("The machine", ["-c", DESCRIBE, *flags], 60):
            return 1
        seconds = min(BENCHMARK_S, end - time.monotonic())
        report.step("Benchmark", ["-m", "benchmarks.gpu", *flags], seconds, is_benchmark=True)
        # A process for each file, as a test that fails may take the device with it.
        for file in sorted(ROOT.glob("tests/handler/gpu/test_*.py")):
            marks = [] if options.rehearse else ["-m", "gpu"]
            tests = ["-m", "pytest", "-q", "--tb=short", *marks, str(file)]
            report.step(file.name, tests, end - time.monotonic())
    report.conclude()
    print(f"The report is in {report.path}")
    return bool(report.failed or report.missed)


if __name__ == "__main__":
    sys.exit(main())
