"""The samples that each release wrote. Never write tests/data/release-* again."""

import shutil
import zipfile

import tensorferry
from tests.paths import ROOT

# Each release's archive has a name of its own, so that one server can hold them all.
FOLDERS = {
    "net": ROOT / "tests" / "data" / "release-0.1",
    "bounded": ROOT / "tests" / "data" / "release-0.2",
    "rent": ROOT / "tests" / "data" / "release-0.3",
}


def archive_of(model):
    return FOLDERS[model] / f"{model}.mar"


def message(model, name):
    return tensorferry.decode((FOLDERS[model] / f"{name}.safetensors").read_bytes())


def versions_on(engine):
    """On TorchServe, version 1.0 runs the tensorferry that it carries, and 2.0 runs this one."""
    return ["1.0", "2.0"] if engine == "torchserve" else ["1.0"]


def store_for(engine, folder):
    for model in FOLDERS:
        shutil.copy(archive_of(model), folder)
        if "2.0" in versions_on(engine):
            copy_without_tensorferry(archive_of(model), folder / f"{model}-2.mar")
    return folder


def copy_without_tensorferry(source, target):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            if name.startswith("MAR-INF/"):
                new.writestr(name, old.read(name).replace(b'"1.0"', b'"2.0"'))
            elif not name.startswith("tensorferry/"):
                new.writestr(name, old.read(name))
