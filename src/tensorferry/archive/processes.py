"""The child processes of `pack`. None outlives it, and nor does any that a handler starts."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

import tensorferry
from tensorferry.errors import Error, add_note, printable

if TYPE_CHECKING:
    from tensorferry.archive.stage import Stage

_SERVER_PACKAGES = ("torch", "ts", "numpy", "yaml", "psutil", "transformers", "onnxruntime")
# At Python's usual threshold, much of torch's import goes on looking for garbage.
_TRIAL = "import gc; gc.set_threshold(50_000); import tensorferry.archive.trial as t; t.main()"


def in_clean_process(
    stage: Stage, unpacked: Path, config: dict[str, Any], *task: object
) -> dict[str, Any]:
    """Run a task of trial.py in the folder `unpacked`, and then delete that folder.

    Like a worker, the process can import only from that folder and from installed packages.
    """
    # The installed package stands in for the archive's copy, which lacks trial.py and any bytecode.
    (unpacked / "tensorferry").symlink_to(Path(tensorferry.__file__).resolve().parent)
    result = stage.work / "report.json"
    timeout = config["startupTimeout"]
    result.unlink(missing_ok=True)
    command = trial_command(result, *task)
    try:
        run = run_command(command, unpacked, timeout, PYTHONPATH=_path_to_server_packages())
    except subprocess.TimeoutExpired:
        raise Error(
            f"the archive did not load within its startupTimeout of {timeout:g} s; raise that in "
            "the config if the model needs longer"
        ) from None
    shutil.rmtree(unpacked)

    if not result.exists():
        raise Error(
            f"loading the archive crashed (status {run.returncode}): {last_line(run.stdout)}"
        )
    report: dict[str, Any] = json.loads(result.read_bytes())
    if "error" in report:
        cause = stage.with_given_paths(report["error"], unpacked)
        error = Error(f"the archive does not load: {cause}{_path_hint(report.get('missing'))}")
        add_note(error, run.stdout[-8000:])
        raise error
    return report


def run_command(
    command: list[str], folder: Path, timeout: float | None = None, **variables: str
) -> subprocess.CompletedProcess[str]:
    # Output goes to a file, as reading a pipe would also wait for processes that a handler started.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        try:
            status = process.wait(timeout)
        except BaseException:
            kill_descendants(process.pid)
            process.kill()
            # Not process.wait(): the signal may have interrupted that while it held its lock.
            with contextlib.suppress(ChildProcessError):
                os.waitpid(process.pid, 0)
            process.poll()
            raise
        output.seek(0)
        return subprocess.CompletedProcess(command, status, output.read())


def _path_to_server_packages() -> str:
    """PYTHONPATH without the caller's own code, which would hide a file left out of the archive."""
    specs = filter(None, map(importlib.util.find_spec, _SERVER_PACKAGES))
    homes = {Path(spec.origin).parents[1].resolve() for spec in specs if spec.origin}
    return os.pathsep.join([".", *(str(entry) for entry in _python_path() if entry in homes)])


def _python_path() -> list[Path]:
    given = os.environ.get("PYTHONPATH")
    return [Path(entry).resolve() for entry in given.split(os.pathsep)] if given else []


def _path_hint(module: str | None) -> str:
    """Advice for a module that the clean process lacked, if the caller's PYTHONPATH has it."""
    if module is None or "." in module:  # the package itself was found
        return ""
    spec = PathFinder.find_spec(module, list(map(str, _python_path())))
    if spec is None:
        return ""
    place = next(iter(spec.submodule_search_locations or ()), spec.origin)
    return (
        ". This program finds that module through PYTHONPATH, which a server will not have. "
        f"Add {place} with --extra-file or extra_files=, or install it as a package"
    )


def last_line(output: str) -> str:
    return printable(output.strip().rpartition("\n")[2])


def trial_command(report: Path, *task: object) -> list[str]:
    return [sys.executable, "-c", _TRIAL, str(report), json.dumps(task)]


def kill_descendants(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
