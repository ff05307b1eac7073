"""Plain torch-model-archiver, as its users call it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

# What its script runs. The script is elsewhere if the archiver came from a folder of wheels.
_COMMAND = "from model_archiver.model_packaging import generate_model_archive as run; run()"


def archive(store: Path, name: str, handler: Path, version: str = "1.0", **files: Path) -> Path:
    """`files` are the archiver's options: serialized_file, model_file, config_file, ..."""
    command = [sys.executable, "-c", _COMMAND]
    command += ["--model-name", name, "--version", version, "--handler", str(handler)]
    for option, path in files.items():
        command += [f"--{option.replace('_', '-')}", str(path)]
    # The archiver deletes $TMPDIR/NAME, so it gets a temp folder of its own.
    with tempfile.TemporaryDirectory() as scratch:
        command += ["--export-path", str(store), "--archive-format", "zip-store"]
        subprocess.run(command, env={**os.environ, "TMPDIR": scratch}, check=True)
    return (store / f"{name}.mar").rename(store / f"{name}-{version}.mar")
