"""Tries what reads a stranger's bytes: python -m scripts.fuzz TARGET [-flag=N]

limits    times the refusal of messages that are beyond the format's limits
decode    messages
frames    the port's first bytes, and the direct protocol's frames and their JSON
requests  gRPC requests for inference and management, HTTP forms, and key files
files     the file readers

Each parser may raise only the error that its callers handle. An input that fails, takes over a
second (`files`: two) or needs over 2 GiB is saved under build/fuzz/.
"""

import contextlib
import functools
import json
import logging
import sys
import time
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path

import atheris

_IS_TIMED = sys.argv[1:] == ["limits"]
with (
    contextlib.nullcontext()
    if _IS_TIMED
    else atheris.instrument_imports(["tensorferry", "python_multipart"])
):
    from tensorferry import DecodeError, Error, Unauthorized, decode, encode
    from tensorferry.engines.native.ports import rpc as native_rpc
    from tensorferry.engines.native.ports.direct import read_target
    from tensorferry.engines.native.ports.port import read_head
    from tensorferry.files.detect import Format
    from tensorferry.files.readers import read_contents
    from tensorferry.front.keys import key_of
    from tensorferry.front.rpc import read_call
    from tensorferry.interop.fields import fields_in
    from tensorferry.interop.protobuf import integer_field, sized_field
    from tensorferry.protocol import calls, frames, ids
    from tensorferry.protocol.keys import key_in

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

    reader = frames.FrameReader(place)
    found = list[object]()
    with contextlib.suppress(DecodeError):
        while data and not found:
            part = data[: min(step, len(reader.space))]
            data = data[len(part) :]
            reader.space[: len(part)] = part
            if whole := reader.advance(len(part)):
                found.append((repr(whole[0]), whole[1] and bytes(whole[1])))
    return found


def try_frames(data: bytes) -> None:
    """The direct protocol's parsers. Bytes mean the same, however they are cut up."""
    in_pieces = read_frames(data, 1 + sum(data[-1:]) % 63)
    at_once = read_frames(data, len(data))
    assert not at_once or at_once == in_pieces
    try_whole_frame(data)
    with contextlib.suppress(calls.Failure):
        target = read_target(data)
        assert target.model
        assert target.request_size >= 0
    try:
        request = read_head(data)
    except ValueError:
        return
    if request:
        assert read_head(data + b"more") == request
        key_of(request[1].get("authorization", ""))


def try_whole_frame(data: bytes) -> None:
    """The short way for a frame that arrives in one read has to agree with the long way."""
    reader = frames.FrameReader(lambda head: None)
    reader.space[: len(data)] = data = data[: len(reader.space)]
    if whole := reader.take_whole(len(data)):
        kind, meta, body, seconds = whole
        assert frames.head(kind, len(body), meta, seconds)[:16] == data[:16]
        assert data.endswith(meta + body)


def frame_seeds() -> Iterable[bytes]:
    segment = [1, 3, "a" * 32]
    shared = {"reply_to": segment, "request_in": segment, "request_size": 9, "if_ready": True}
    for target in ({"model": "m"}, {"model": "m", "version": "1", "encoding": "stream", **shared}):
        meta = json.dumps(target).encode()
        yield meta
        yield frames.head(frames.CALL, len(encode(1)), meta, 30) + encode(1)
    yield frames.head(frames.REPLY, 100) + bytes(100)
    yield b'{"model":' + b"[" * 4000
    yield b"GET /v2/models/a%20b/ready?x HTTP/1.1\r\nhost: h\r\n\r\n"
    upgrade = f"connection: Upgrade\r\nupgrade: {frames.UPGRADE}\r\nauthorization: Bearer k"
    yield f"GET {frames.PATH} HTTP/1.1\r\n{upgrade}\r\n\r\n".encode()


def try_request(data: bytes) -> None:
    """For HTTP, the first line is the Content-Type and the second the query."""
    with contextlib.suppress(calls.Failure):
        assert read_call(data, 2**20, ids.Origin("fuzz")).model
    with contextlib.suppress(calls.Failure):
        fields_in(calls.PROTOBUF, memoryview(data), "", "")
    for _, kinds in native_rpc._MANAGEMENT_RPCS.values():
        with contextlib.suppress(Error):
            assert native_rpc.read_parameters(data, kinds).keys() <= kinds.keys()
    with contextlib.suppress(Unauthorized):
        key = key_in(data)
        assert key_of(f"Bearer {key}") == key.encode()
    content_type, _, rest = data.partition(b"\n")
    query, _, body = rest.partition(b"\n")
    with contextlib.suppress(calls.Failure):
        fields_in(
            calls.HTTP, memoryview(body), *(t.decode("latin-1") for t in (content_type, query))
        )


def request_seeds() -> Iterable[bytes]:
    def field(number: int, value: bytes) -> bytes:
        return b"".join(sized_field(number, value))

    yield field(1, b"model") + field(2, b"1.0") + field(3, field(1, b"data") + field(2, encode(1)))
    yield integer_field(1, 4) + field(5, b"model") + integer_field(8, 1) + field(9, b"model.mar")
    yield b"a-key\n"
    for encoding in ("utf-8", "utf-16"):
        yield json.dumps({"inference": {"key": "a-key"}}).encode(encoding)
    yield b'{"inference":' + b"[" * 4000
    yield b"application/x-www-form-urlencoded\nmodel_name=m\na=1&b=%ff+c"
    part = 'Content-Disposition: form-data; name="a"; filename="f"\r\nContent-Type: text/plain'
    yield f"multipart/form-data; boundary=B\n\n--B\r\n{part}\r\n\r\nx\r\n--B--\r\n".encode()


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
    logging.disable()  # the parser of forms logs each bad one
    atheris.Setup([sys.argv[0], *flags], attempt)
    atheris.Fuzz()


match sys.argv[1:2]:
    case ["limits"]:
        sys.exit(not time_refusals())
    case ["decode"]:
        fuzz("decode", try_decode, messages(), 1)
    case ["frames"]:
        fuzz("frames", try_frames, frame_seeds(), 1)
    case ["requests"]:
        fuzz("requests", try_request, request_seeds(), 1)
    case ["files"]:
        fuzz("files", try_file, files(), 2)
    case _:
        sys.exit(__doc__)
