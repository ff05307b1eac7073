"""bench's flags, and their checks.

They are a table, and not click's decorators, because tensorferry-client has no click. Both
`cli/bench.py` and `standalone.py` collect the flags as text, and hand them to `checked`.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tensorferry.errors import Error, InvalidInput, printable, quoted, suggestion
from tensorferry.wire.dtypes import BY_NAME

HELP = """Measure the throughput and latency of the running model NAME.

Each FILE is a request, read as predict reads it, and INPUT=FILE gives one input by name. With no
files, the requests are the model's examples, or are made up from its signature.

If NAME is a .mar file, bench serves it on free ports, tries batch sizes and numbers of workers,
and prints the settings that give the most throughput within --p99.
"""

MAX_CALLERS = 1024
_DAY_S = 86400
_MAX_RATE = 10**9


class UsageError(Error):
    pass


class Flag(NamedTuple):
    spelled: str
    help: str
    metavar: str | None = None  # a switch has none
    parse: Callable[[str], Any] = str  # raises ValueError, with what it expected
    repeats: bool = False

    @property
    def name(self) -> str:
        return self.spelled.removeprefix("--").replace("-", "_")


@dataclass(frozen=True)
class Options:
    """The parsed flags. The defaults of `seconds` and `warmup` are set in `checked`."""

    name: str
    files: list[Path]
    named: dict[str, Path]
    seconds: float
    warmup: float
    callers: Sequence[int] = ()
    rate: Sequence[float] = ()
    p99: float | None = None
    json: bool = False
    chart: Path | None = None
    shape: Sequence[tuple[str, tuple[int, ...]]] = ()
    dtype: str | None = None
    raw: bool = False
    version: str | None = None
    timeout: float = 30
    retries: int = 0
    direct: bool = False
    no_direct: bool = False
    no_shared_memory: bool = False
    address: str = "localhost:7070"
    key_file: Path | None = None
    ca_file: Path | None = None
    certificate: Path | None = None
    server_name: str | None = None
    workers: Sequence[int] = ()
    batch_sizes: Sequence[int] = ()
    time_limit: float = 300
    install_requirements: bool = False
    archive: Path | None = None

    def client_options(self) -> dict[str, Any]:
        """The arguments for `Client`, other than the server's address and credentials."""
        return {
            "timeout": self.timeout,
            "retries": self.retries,
            "direct": True if self.direct else False if self.no_direct else None,
            "shared_memory": False if self.no_shared_memory else None,
        }


def _number(most: float, *, may_be_zero: bool = False) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if 1e-6 <= value <= most or (may_be_zero and value == 0):
            return value
        raise ValueError(f"a number {'from' if may_be_zero else 'above'} 0, up to {most:,}")

    return parse


def _whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if re.fullmatch("[0-9]{1,10}", text.strip()) and least <= int(text) <= most:
            return int(text)
        raise ValueError(f"a whole number from {least} to {most:,}")

    return parse


def _several(parse_one: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def parse(text: str) -> list[Any]:
        if re.search(r",0[0-9]", text):  # or 1,000 would be 1 and 0
            raise ValueError("commas only between numbers, such as 10,100,1000")
        try:
            return list(dict.fromkeys(map(parse_one, text.split(","))))
        except ValueError as error:
            raise ValueError(f"{error}, or several with commas between them") from None

    return parse


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    if not (match := re.fullmatch(r"(?:(.+)=)?([0-9]{1,10}(?:[,x][0-9]{1,10}){0,31})", text)):
        raise ValueError("INPUT=SIZES, such as input_ids=1,128")
    return match[1] or "", tuple(map(int, re.split("[,x]", match[2])))


def _dtype(text: str) -> str:
    if text not in BY_NAME:
        raise ValueError(f"a dtype such as float32{suggestion(text, BY_NAME)}")
    return text


def _file(text: str) -> Path:
    if not os.access(text, os.R_OK) or Path(text).is_dir():
        raise ValueError("a file that can be read")
    return Path(text)


def _chart(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() != ".svg":
        raise ValueError("a name that ends in .svg")
    if not os.access(f"{path.parent}/.", os.W_OK) or os.path.isdir(path):  # noqa: PTH112
        raise ValueError("a file in a folder that exists and can be written to")
    return path


def _address(text: str) -> str:
    if not text or text.startswith(("http:", "https:")):
        raise ValueError("HOST:PORT, such as localhost:7070")
    return text


_seconds = _number(_DAY_S)
_LOAD = [
    Flag(
        "--callers",
        "Concurrent callers; each number is measured in turn. With --rate, the most calls "
        "in flight.  [default: 1,4,16; with --rate, 64]",
        "N,...",
        _several(_whole(1, MAX_CALLERS)),
    ),
    Flag(
        "--rate",
        "Make this many calls a second, and count latency from when each was due.",
        "N,...",
        _several(_number(_MAX_RATE)),
    ),
    Flag(
        "--seconds", "Seconds to measure each load.  [default: 5; for an archive, 3]", "S", _seconds
    ),
    Flag(
        "--warmup",
        "Seconds of unmeasured calls before each load.  [default: a fifth of --seconds]",
        "S",
        _number(_DAY_S, may_be_zero=True),
    ),
    Flag("--p99", "The p99 latency budget. Exit with 1 if nothing meets it.", "MS", _number(10**8)),
    Flag("--json", "Print the results as JSON."),
    Flag("--chart", "Also draw the results in this .svg file.", "FILE", _chart),
    Flag("--shape", "The shape of a made-up input. Repeatable.", "INPUT=N,...", _shape, True),
    Flag("--dtype", "Cast the files' tensors to this dtype, such as float32.", "DTYPE", _dtype),
    Flag("--raw", "Send files as they are, to a handler with formats of its own."),
    Flag("--timeout", "Seconds to wait for each call.  [default: 30]", "S", _seconds),
    Flag(
        "--retries",
        "Retries for each call.  [default: 0, so that errors show]",
        "N",
        _whole(0, 100),
    ),
    Flag("--direct", "Fail, with the reason, if calls cannot use the direct protocol."),
    Flag("--no-direct", "Send every call by gRPC."),
    Flag("--no-shared-memory", "Never pass tensors through shared memory, as if on another host."),
]
_FOR_SERVERS = [
    Flag("--version", "The model's version, if not the default one.", "TEXT"),
    Flag(
        "--address", "The server's gRPC address.  [default: localhost:7070]", "HOST:PORT", _address
    ),
    Flag("--key-file", "A file with the server's key, if not found automatically.", "FILE", _file),
    Flag("--ca-file", "Use TLS, and trust these PEM certificates.", "FILE", _file),
    Flag("--certificate", "A PEM file with your certificate and its key.", "FILE", _file),
    Flag("--server-name", "The name in the certificate, if it differs from the host's.", "TEXT"),
]
_FOR_ARCHIVES = [
    Flag(
        "--workers",
        "For an archive: the numbers of workers to try.  [default: 1,2,4, at most the core count]",
        "N,...",
        _several(_whole(1, 64)),
    ),
    Flag(
        "--batch-sizes",
        "For an archive: the batch sizes to try.  [default: 1,4,16, and the archive's]",
        "N,...",
        _several(_whole(1, 4096)),
    ),
    Flag(
        "--time-limit",
        "For an archive: seconds for the whole search.  [default: 300]",
        "S",
        _seconds,
    ),
    Flag("--install-requirements", "For an archive: let pip install what it requires."),
]
FLAGS = [*_LOAD, *_FOR_SERVERS, *_FOR_ARCHIVES]

_CONFLICTS = [
    ("direct", "no_direct", "--direct and --no-direct contradict each other"),
    ("raw", "dtype", "--raw sends files as they are, so it takes no --dtype"),
]


def checked(name: str, words: Sequence[str], texts: Mapping[str, Any]) -> Options:
    """`texts` holds each flag by its name: None, False or empty if it was not given."""
    from tensorferry.files.arguments import split_words  # late, as it imports NumPy

    flags = [flag for flag in FLAGS if texts[flag.name] not in (None, False, (), [])]
    given = {flag.name: _parsed(flag, texts[flag.name]) for flag in flags}
    try:
        files, named = split_words(words)
    except InvalidInput as error:
        raise UsageError(str(error)) from None
    for one, other, problem in _CONFLICTS:
        if one in given and other in given:
            raise UsageError(problem)
    is_archive = name.lower().endswith(".mar") or "/" in name
    seconds = given.setdefault("seconds", 3 if is_archive else 5)
    given.setdefault("warmup", seconds / 5)
    options = Options(name, files, named, archive=Path(name) if is_archive else None, **given)
    _check_target(options, flags)
    _check_requests(options)
    if options.rate and len(options.callers) > 1:
        raise UsageError("with --rate, --callers is the most calls in flight; give one number")
    return options


def _parsed(flag: Flag, given: Any) -> Any:
    def parse(text: str) -> Any:
        try:
            return flag.parse(text)
        except ValueError as error:
            raise UsageError(f"{flag.spelled}: expected {error}, got {quoted(text)}") from None

    if flag.metavar is None:
        return True
    return list(map(parse, given)) if flag.repeats else parse(given)


def _check_target(options: Options, flags: list[Flag]) -> None:
    if options.archive is None:
        if misplaced := [flag.spelled for flag in flags if flag in _FOR_ARCHIVES]:
            raise UsageError(
                f"{misplaced[0]} is for trying settings on an archive; give its .mar file in "
                f"place of the name {quoted(options.name)}"
            )
        return
    if not os.path.isfile(options.archive):  # noqa: PTH113 (Path raises on a long name)
        raise UsageError(f"there is no archive {printable(options.name)}")
    if misplaced := [flag.spelled for flag in flags if flag in _FOR_SERVERS]:
        raise UsageError(
            f"an archive gets a server of its own, so it takes no {misplaced[0]}; to measure a "
            "running model, give its name"
        )
    if options.p99 is None:
        raise UsageError(
            "to choose an archive's settings, give the latency that you can accept, such as "
            "--p99 50; to measure a running model, give its name"
        )
    if options.seconds + options.warmup >= options.time_limit:
        raise UsageError(f"a --time-limit of {options.time_limit:g} s is too short for --seconds")


def _check_requests(options: Options) -> None:
    has_files = bool(options.files or options.named)
    if options.shape and has_files:
        raise UsageError("--shape is for requests that are made up, and files keep their shapes")
    if not has_files and (options.raw or options.dtype):
        raise UsageError(f"{'--raw' if options.raw else '--dtype'} is for files; give one")
    if options.raw and options.files and "data" in options.named:
        raise UsageError("--raw sends each FILE as the field data, so leave out data=")
