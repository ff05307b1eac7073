"""Runs torch-model-archiver on a stage, and tries the result before anyone can use it."""

from __future__ import annotations

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from tensorferry.archive.stage import Stage
from tensorferry.errors import Error, add_note, printable
from tensorferry.files.mar import SIGNATURE_FILE

_SERVER_PACKAGES = ("torch", "ts", "numpy", "yaml", "psutil", "transformers", "onnxruntime")


def run_archiver(stage: Stage, name: str, version: str) -> Path:
    # Relative paths, as the archiver reads commas and brackets in them as syntax.
    options = {"extra-files": stage.files, **stage.options}
    command = [sys.executable, "-m", "model_archiver.model_packaging", f"--model-name={name}"]
    command += [f"--{option}={path.relative_to(stage.work)}" for option, path in options.items()]
    command += [f"--version={version}", "--export-path=.", "--archive-format=zip-store"]
    scratch = stage.work / "scratch"  # it deletes $TMPDIR/NAME without asking
    scratch.mkdir()
    run = _run(command, stage.work, TMPDIR=str(scratch))
    if run.returncode:
        raise Error(f"torch-model-archiver failed: {_last_line(run.stdout)}")
    return stage.work / f"{name}.mar"


def try_archive(archive: Path, batch_size: int, timeout: float) -> dict[str, Any]:
    """Load it in a process that has the archive and the installed packages, and nothing else.

    The signature that this finds goes into the archive, to be read without running any code.
    """
    unpacked, result = archive.with_name("unpacked"), archive.with_name("report.json")
    with zipfile.ZipFile(archive) as contents:
        contents.extractall(unpacked)
    command = [sys.executable, "-m", "tensorferry.archive.trial", str(result), str(batch_size)]
    try:
        run = _run(command, unpacked, timeout, PYTHONPATH=_path_to_server_packages())
    except subprocess.TimeoutExpired:
        raise Error(
            f"the archive did not load within its startupTimeout of {timeout:g} s; raise that in "
            "the config if the model needs longer"
        ) from None
    shutil.rmtree(unpacked)

    if not result.exists():
        raise Error(
            f"loading the archive crashed (status {run.returncode}): {_last_line(run.stdout)}"
        )
    report: dict[str, Any] = json.loads(result.read_bytes())
    if "error" in report:
        error = Error(f"the archive does not load: {report['error']}")
        add_note(error, run.stdout[-8000:])
        raise error
    if "signature" in report:
        with zipfile.ZipFile(archive, "a") as contents:
            contents.writestr(SIGNATURE_FILE, json.dumps(report["signature"]))
    return report


def _run(
    command: list[str], folder: Path, timeout: float | None = None, **variables: str
) -> subprocess.CompletedProcess[str]:
    # Not a pipe, which would stay open for as long as any process that a handler started.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        run = subprocess.run(
            command,
            cwd=folder,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            timeout=timeout,
        )
        output.seek(0)
        return subprocess.CompletedProcess(command, run.returncode, output.read())


def _path_to_server_packages() -> str:
    """PYTHONPATH without the caller's own code, which would hide a file left out of the archive."""
    specs = filter(None, map(importlib.util.find_spec, _SERVER_PACKAGES))
    homes = {Path(spec.origin).parents[1].resolve() for spec in specs if spec.origin}
    entries = (
        Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)
    )
    return os.pathsep.join([".", *(str(entry) for entry in entries if entry in homes)])


def _last_line(output: str) -> str:
    return printable(output.strip().rpartition("\n")[2])
