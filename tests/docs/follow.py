"""Follows a page of the manual from top to bottom, as a reader would.

- A block whose first line is a comment with only a file's name is saved as that file.
- `python` blocks run in one interpreter, and `sh` blocks in one shell, whose exported variables
  and folder reach the interpreter too.
- `tensorferry serve` runs on in the background once it is ready, and `$!` is its process id. It is
  stopped at the end of the page, with every other job of the shell. A second `serve` that has no
  `&` of its own replaces the first, as if the reader had pressed Ctrl-C.
- A block is left out if the line before it is `<!-- tested by FILE -->` or `<!-- not run: WHY -->`.

Several pages can be followed in one go, to share a server and torch's import. Each starts with no
Python names.

The page has a network namespace of its own, so the usual ports are free and nothing downloads.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
BLOCK = r"(?ms)^(?:<!-- ((?:tested by|not run:) [^\n]*?) -->\n)?```(\w*)\n(.*?)^```"
SERVE = r"(?m)^((?:\w+=\S+ )*tensorferry serve\b[^#&\n]*)(&?)"
SHELL = r"""
set -e
trap 'for job in $(jobs -rp); do kill $job || true; done; wait' EXIT
beside() {
    local log; log=$(mktemp serve-XXXX.log)
    env "$@" >$log 2>&1 </dev/null &
    until grep -q ^Ready $log; do kill -0 $! || { cat $log >&2; return 1; }; sleep 0.05; done
    cat $log
}
instead() {
    [ -z "$served" ] || { kill $served; wait $served; } || true
    beside "$@"
    served=$!
}
"""


class Block(NamedTuple):
    excuse: str
    language: str
    code: str

    @property
    def file(self):
        name = re.match(r"(?:#|//) ([\w/-]+\.\w+)\n", self.code)
        return name and name[1]


class Transcript(list):
    """Each block that ran, with what it printed."""

    def __call__(self, words):
        """What the one block that holds `words` printed."""
        [printed] = (printed for code, printed in self if words in code)
        return printed


def blocks(page):
    return [Block(*found) for found in re.findall(BLOCK, (ROOT / page).read_text())]


def follow(pages, folder, setup="", then=""):
    """Runs a page or a list of them in `folder`, with the shell commands `setup` before the first
    and `then` after each."""
    for name in ("handlers", "client", "demo", "deploy", "config.properties"):
        subprocess.check_call(["cp", "-rL", ROOT / name, folder])
    steps = [Block("", "sh", setup)]
    for page in pages if isinstance(pages, list) else [pages]:
        steps += [Block("", "page", str(page)), *blocks(page), Block("", "sh", then)]
    (folder / ".steps").write_text(json.dumps([step for step in steps if not step.excuse]))
    command = [ROOT / "scripts" / "offline.sh", sys.executable, "-P", __file__]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    # Servers link their keys in the cache by port, and pages that run at once have the same ports.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    environment.setdefault("HF_HOME", str(cache / "huggingface"))
    environment["XDG_CACHE_HOME"] = str(folder / ".cache")
    # A file, as a pipe would stay open in any server that the page left running.
    with (folder / ".errors").open("w+") as errors:
        status = subprocess.call(command, cwd=folder, env=environment, stderr=errors)
    assert status == 0, (folder / ".errors").read_text()
    return Transcript(json.loads((folder / ".transcript").read_text()))


def in_shell(shell, code, folder):
    code = re.sub(SERVE, lambda m: f"{'beside' if m[2] else 'instead'} {m[1]}", code)
    (folder / ".step").write_text(code)
    report = f"env -0 >{folder}/.environment; echo"
    shell.stdin.write(f"source {folder}/.step </dev/null >>{folder}/.printed; {report}\n")
    shell.stdin.flush()
    assert shell.stdout.readline(), "a command failed"
    pairs = (folder / ".environment").read_text().split("\0")[:-1]
    os.environ.clear()
    os.environ.update(pair.split("=", 1) for pair in pairs)
    os.chdir(os.environ["PWD"])


def main():
    folder = Path.cwd()
    sys.path.insert(0, "")
    transcript = []
    printed = (folder / ".printed").open("a+")
    os.dup2(printed.fileno(), 1)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["bash"], **pipes) as shell:
        shell.stdin.write(SHELL)
        for step in map(Block._make, json.loads((folder / ".steps").read_text())):
            print(f"--- {step.code}", file=sys.stderr, flush=True)
            if step.language == "page":
                names = {"__name__": "__main__"}
                continue
            start = printed.seek(0, os.SEEK_END)
            if step.file:
                Path(step.file).parent.mkdir(parents=True, exist_ok=True)
                Path(step.file).write_text(step.code)
            elif step.language == "python":
                exec(step.code, names)
            elif step.language == "sh":
                in_shell(shell, step.code.replace("\\\n", ""), folder)
            sys.stdout.flush()
            printed.seek(start)
            transcript.append((step.code, printed.read()))
            print(transcript[-1][1], file=sys.stderr)
    (folder / ".transcript").write_text(json.dumps(transcript))


if __name__ == "__main__":
    main()
