"""Builds the C++ programs once, or skips their tests where the tools are missing."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cpp.codec import Codec
from tests.paths import ROOT

PACKAGES = "g++ make cmake libgrpc++-dev libprotobuf-dev protobuf-compiler-grpc"


def missing_parts():
    tools = ("c++", "make", "cmake", "protoc", "grpc_cpp_plugin")
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        return missing
    headers = ("grpcpp/grpcpp.h", "google/protobuf/message.h", "sanitizer/asan_interface.h")
    return [header for header in headers if not has_header(header)]


def has_header(name):
    source = f"#if !__has_include(<{name}>)\n#error\n#endif\n"
    run = subprocess.run(["c++", "-E", "-xc++", "-"], input=source, capture_output=True, text=True)
    return run.returncode == 0


@pytest.fixture(scope="session")
def programs():
    """The folder that holds codec, embeddings and predict."""
    if missing := missing_parts():
        reason = f"C++ needs {', '.join(missing)}: apt-get install {PACKAGES}"
        if os.environ.get("TENSORFERRY_REQUIRE_CPP") == "1":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)

    build = ROOT / "build" / "cpp-tests"  # kept, so that the next run builds only what has changed
    for arguments in (
        ["-S", Path(__file__).parent, "-B", build, f"-DPython3_EXECUTABLE={sys.executable}"],
        ["--build", build, "--parallel", "2"],
    ):
        run = subprocess.run(["cmake", *arguments], capture_output=True, text=True)
        if run.returncode:
            pytest.fail(f"the C++ build failed:\n{run.stdout}{run.stderr}", pytrace=False)
    return build / "bin"


@pytest.fixture(scope="package")
def cpp(programs):
    codec = Codec(programs / "codec")
    yield codec
    assert codec.close() == 0
