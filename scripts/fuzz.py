"""Coverage-guided fuzzing of what reads a stranger's bytes. Only `DecodeError` may come out.

Arguments go to libFuzzer, which saves any input that fails under build/fuzz/.
"""

import contextlib
import sys
from pathlib import Path

import atheris
import torch

with atheris.instrument_imports(include=["tensorferry"]):
    from tensorferry import DecodeError, decode, encode

CORPUS = Path("build/fuzz/corpus")
SEEDS = [
    torch.ones(2, 3),
    {"a": [torch.tensor(True), (None, 2**70, float("nan"))], 1: b"x", "s": "\ud800"},
    {"empty": torch.ones(0, 3), "half": torch.ones(2, dtype=torch.bfloat16)},
]


def try_decode(data: bytes) -> None:
    # A header of another length is all but never found by chance, so the true one is tried too.
    header, _, rest = data[8:].partition(b"\xff")
    for message in (data, len(header).to_bytes(8, "little") + header + rest):
        with contextlib.suppress(DecodeError):
            again = encode(decode(message, copy=len(data) % 2 == 0))
            assert encode(decode(again)) == again


def write_seeds() -> None:
    CORPUS.mkdir(parents=True, exist_ok=True)
    golden = [path.read_bytes() for path in Path("tests/data/format-1").iterdir()]
    for number, message in enumerate([*golden, *map(encode, SEEDS)]):
        end = 8 + int.from_bytes(message[:8], "little")
        (CORPUS / f"seed-{number}").write_bytes(message)
        (CORPUS / f"split-{number}").write_bytes(message[:end] + b"\xff" + message[end:])


if __name__ == "__main__":
    write_seeds()
    limits = ["-rss_limit_mb=2048", "-malloc_limit_mb=1024", "-timeout=1", "-max_len=8192"]
    options = [*limits, f"-artifact_prefix={CORPUS.parent}/", *sys.argv[1:], str(CORPUS)]
    atheris.Setup([sys.argv[0], *options], try_decode)
    atheris.Fuzz()
