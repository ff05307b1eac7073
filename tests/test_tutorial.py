"""docs/tutorial.md, followed from top to bottom in an empty folder."""

import json
import re
import shlex
import subprocess
from contextlib import ExitStack

import pytest
import torch

import tensorferry
from tests.paths import ROOT

# The test's server may not get the usual ports, so commands that call it are told its address.
WITH_ADDRESS = r"(?m)^(tensorferry (?:bench|deploy|status|rollback|remove)\b.*)"


def serving(command, stack):
    server = stack.enter_context(subprocess.Popen(shlex.split(command), stdout=subprocess.PIPE))
    stack.callback(server.terminate)
    ready = server.stdout.readline().decode()
    return re.match(r"Ready: gRPC on \S+:(\d+), HTTP on \S+:(\d+)", ready).groups()


@pytest.mark.hub
def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "tutorial.md").read_text().partition("## 1.")[2]
    grpc, http, printed = "7070", "8080", {}
    with ExitStack() as stack:
        for language, code in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page):
            code = code.replace("7070", grpc).replace("8080", http)
            if name := re.match(r"# (\w+\.\w+)\n", code):
                (tmp_path / name[1]).write_text(code)
            elif language == "python":
                exec(code, {})
            elif code.startswith("tensorferry serve"):
                grpc, http = serving(code, stack)
            else:
                code = re.sub(WITH_ADDRESS, rf"\1 --address localhost:{grpc}", code)
                printed[code] = subprocess.check_output(["bash", "-ec", code], text=True)
        status = ["tensorferry", "status", "--json", "--address", f"localhost:{grpc}"]
        at_the_end = json.loads(subprocess.check_output(status))

    # The second model has a shorter limit than its tokenizer says.
    long = ["ferry " * 126, "ferry " * 126 + "cheese " * 200]
    with tensorferry.load("model_store/embed.mar") as model:
        torch.testing.assert_close(*model.predict(long))

    def output_of(word):
        [output] = (output for code, output in printed.items() if word in code)
        return output

    assert [len(vector) for vector in json.loads(output_of("curl"))] == [384]
    assert all(word in output_of("bench") for word in ("example", "BATCH", "QUEUE", "FORWARD"))
    assert "2.0 (default)" in output_of("deploy")
    assert at_the_end["embed"]["default"] == "1.0"
