"""Tries what reads a stranger's bytes: python -m scripts.fuzz limits|decode|frames|files [-flag=N]

`decode` and `frames` may raise only `DecodeError`, and the readers of `files` only our errors.
An input that fails, takes over a second (`files`: two) or needs over 2 GiB is saved under
build/fuzz/.
"""

import contextlib
import functools
import json
import sys
import time
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path

import atheris

_IS_TIMED = sys.argv[1:] == ["limits"]
with contextlib.nullcontext() if _IS_TIMED else atheris.instrument_imports(["tensorferry"]):
    from tensorferry import DecodeError, Error, decode, encode
    from tensorferry.files.detect import Format
    from tensorferry.files.readers import read_contents
    from tensorferry.protocol import frames, leases

FOLDER = Path("build/fuzz")
_PARSERS = [functools.partial(read_contents, kind=kind) for kind in (None, *Format)]


def framed(header: bytes, data: bytes = b"") -> bytes:
    return len(header).to_bytes(8, "little") + header + data


def try_decode(data: bytes) -> None:
    # A header of another length is all but never found by chance, so the true one is tried too.
    header, _, rest = data[8:].partition(b"\xff")
    for message in (data, framed(header, rest)):
        with contextlib.suppress(DecodeError):
            again = encode(decode(message, copy=len(data) % 2 == 0))
            assert encode(decode(again)) == again


def read_frames(data: bytes, step: int) -> list[object]:
    """What a reader makes of the bytes, if they arrive at most `step` at a time."""

    def place(head: frames.Head) -> memoryview | None:
        return memoryview(bytearray(head.size)) if head.size < 2**16 and head.kind % 2 else None

    reader, found = frames.FrameReader(place), list[object]()
    with contextlib.suppress(DecodeError):
        while data and not found:
            part, data = data[: min(step, len(reader.space))], data[min(step, len(reader.space)) :]
            reader.space[: len(part)] = part
            if whole := reader.advance(len(part)):
                found.append((repr(whole[0]), whole[1] and bytes(whole[1])))
    return found


def try_frames(data: bytes) -> None:
    """The direct path's parsers: frames, a client's greeting, and a lease."""
    in_pieces = read_frames(data, 1 + sum(data[-1:]) % 63)
    at_once = read_frames(data, len(data))
    assert not at_once or at_once == in_pieces
    with contextlib.suppress(DecodeError):
        leases.split_offer(memoryview(data + len(data).to_bytes(4, "little") + b"t" * 16), "t" * 16)
    with contextlib.suppress(DecodeError):
        leases.Issuer(b"secret").answer(
            data.ljust(leases.GREETING.size)[: leases.GREETING.size], "w", 0
        )
        raise AssertionError("a greeting without the secret was accepted")


def frame_seeds() -> Iterable[bytes]:
    yield b"".join(frames.frame(frames.CALL, [memoryview(encode(1))], 30, bytes(32)))
    yield b"".join(frames.frame(frames.REPLY, [memoryview(bytes(100))]))
    yield leases.Handshake(bytes(32), "w").greeting
    lease = leases.Lease(bytes(32), 1, (leases.Worker("a" * 32, 7100),), False, 2**28)
    yield from (leases.write_offer(offer, "")[:-20] for offer in (lease, leases.NoLease("off")))


def try_file(data: bytes) -> None:
    """The last byte picks the reader."""
    with contextlib.suppress(Error):
        _PARSERS[sum(data[-1:]) % len(_PARSERS)](data[:-1])


def messages() -> Iterable[bytes]:
    for path in Path("tests/data/format-1").iterdir():
        message = path.read_bytes()
        end = 8 + int.from_bytes(message[:8], "little")
        yield from (message, message[:end] + b"\xff" + message[end:])


def files() -> Iterable[bytes]:
    for seed in import_module("tests.formats.test_damage").SEEDS:
        for number, parser in enumerate(_PARSERS):
            with contextlib.suppress(Error):
                parser(seed)
                yield seed + bytes([number])


def time_refusals() -> bool:
    def tensor(shape: list[int]) -> bytes:
        return framed(
            json.dumps({"x": {"dtype": "U8", "shape": shape, "data_offsets": [0, 1]}}).encode(),
            b"x",
        )

    def nested(depth: int) -> bytes:
        fields = f'{{"version":1,"value":{"[" * depth}{"]" * depth}}}'
        return framed(json.dumps({"__metadata__": {"tensorferry": fields}}).encode())

    cases = {
        "a header over 16 MiB": framed(b"{}".ljust(2**24 + 1)),
        "nesting of 65": nested(65),
        "nesting of 8 million": nested(8_000_000),
        "rank 33": tensor([1] * 33),
        "rank 5 million": tensor([1] * 5_000_000),
        "a shape of 2^62 bytes": tensor([2**31, 2**31]),
        "one key, 2 million times": framed(b"{" + b'"x":1,' * 2_000_000 + b'"x":1}'),
    }
    slowest = 0.0
    for name, message in cases.items():
        started = time.perf_counter()
        with contextlib.suppress(DecodeError):
            decode(message)
            sys.exit(f"{name} was accepted")
        slowest = max(slowest, seconds := time.perf_counter() - started)
        print(f"{seconds:.3f} s to refuse {name}")
    return slowest < 1


def fuzz(name: str, attempt: Callable[[bytes], None], seeds: Iterable[bytes], seconds: int) -> None:
    (FOLDER / name).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (FOLDER / name / f"seed-{number}").write_bytes(seed)
    limits = ["-rss_limit_mb=2048", f"-timeout={seconds}", "-max_len=8192"]
    flags = [*limits, f"-artifact_prefix={FOLDER}/", *sys.argv[2:], str(FOLDER / name)]
    atheris.Setup([sys.argv[0], *flags], attempt)
    atheris.Fuzz()


match sys.argv[1:2]:
    case ["limits"]:
        sys.exit(not time_refusals())
    case ["decode"]:
        fuzz("decode", try_decode, messages(), 1)
    case ["frames"]:
        fuzz("frames", try_frames, frame_seeds(), 1)
    case ["files"]:
        fuzz("files", try_file, files(), 2)
    case _:
        sys.exit(__doc__)
