"""The README's handler, commands and client, from a wheel and from a git URL."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from demo.pose import network
from tests.docs.follow import blocks
from tests.paths import ROOT

SAVE = """
import numpy
numpy.save("image.npy", image)
numpy.save("from_client.npy", heatmaps)
"""


def installed(folder, source):
    """A venv with tensorferry from `source`, and with this one's other packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [site] = folder.glob("lib/*/site-packages")
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", "--no-compile", source], check=True)
    # That folder's own .pth files, which lead to the checkout, are not followed.
    (site / "others.pth").write_text(str(Path(torch.__file__).parents[1]))
    return folder / "bin" / "tensorferry"


def files_of(command):
    [package] = command.parents[1].glob("lib/*/site-packages/tensorferry")
    paths = (path for path in package.rglob("*") if path.is_file())
    return {path.relative_to(package): path.read_bytes() for path in paths}


def test_the_readmes_commands_work_installed_outside_the_checkout_without_java(pose_file, tmp_path):
    project, work = tmp_path / "project", tmp_path / "my work"
    shutil.copytree(ROOT / "src", project / "src", symlinks=True, ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "README.md", "LICENSE", "config.properties", "log4j2.xml"):
        shutil.copy(ROOT / name, project)
    for words in ("init -q", "add .", "-c user.name=test -c user.email= commit -qm test"):
        subprocess.run(["git", *words.split()], cwd=project, check=True)
    from_git = installed(tmp_path / "other", f"git+{project.as_uri()}")
    # By way of the sdist, as releases are built.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", project], check=True)
    command = installed(tmp_path / "venv", *project.glob("dist/*.whl"))
    shutil.rmtree(project)
    assert files_of(from_git) == files_of(command)
    subprocess.run([from_git, "--version"], check=True)

    work.mkdir()
    shutil.copy(pose_file, work / "model.pt")
    handler, caller, *_, without_java = blocks("README.md")
    (work / handler.file).write_text(handler.code)
    pack, serve = (shlex.split(line)[1:] for line in without_java.code.splitlines())
    kept = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "JAVA_HOME")}
    here = {"cwd": work, "text": True, "env": kept | {"PATH": str(command.parent)}}
    origin = [command.with_name("python"), "-c", "import tensorferry; print(tensorferry.__file__)"]
    assert subprocess.check_output(origin, **here).startswith(str(tmp_path / "venv"))
    subprocess.run([command, *pack], check=True, **here)
    with subprocess.Popen([command, *serve], stdout=subprocess.PIPE, **here) as server:
        try:
            address = re.search(r"gRPC on (\S+),", server.stdout.readline())[1]
            code = caller.code.replace("localhost:7070", address) + SAVE
            subprocess.run([command.with_name("python"), "-c", code], check=True, **here)
            predict = "predict pose image.npy --output from_command.npy --address"
            subprocess.run([command, *predict.split(), address], check=True, **here)
        finally:
            server.terminate()
    expected = network()(torch.from_numpy(np.load(work / "image.npy"))).detach().sigmoid()
    np.testing.assert_allclose(np.load(work / "from_client.npy"), expected, atol=1e-5)
    np.testing.assert_allclose(np.load(work / "from_command.npy"), expected, atol=1e-5)
