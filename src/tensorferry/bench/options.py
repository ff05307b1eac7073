"""bench's flags and their checks. They use argparse, because tensorferry-client has no click."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tensorferry.errors import InvalidInput, printable, quoted, suggestion
from tensorferry.files.arguments import split_words
from tensorferry.packages import is_installed
from tensorferry.wire.dtypes import BY_NAME

Options = argparse.Namespace
Parse = Callable[[str], Any]

_HELP = """\
Measure the throughput and latency of the running model NAME. If NAME is a .mar
file, serve it on free ports, and find the batch size and number of workers that
give the most throughput within --p99."""
_FILES_HELP = """requests, read as predict reads them. INPUT=FILE gives one input by name. With no
files, the requests are the model's examples, or are made up from its signature"""
_DETAILS = """\
made-up requests:
  They have one row. Other open sizes are 224 for an image's sides, and else
  32. Floats are random, integers are 0 or 1, and text is one sentence. Bytes
  need a file. From another host, a .mar file stands for its examples.

the report:
  Only calls that succeed are timed, a stream up to its last value. LATE is
  the time from when a call was due until it was sent, RETRIES that of failed
  tries, and UNKNOWN that of a handler which reports no timing. A load misses
  the budget if it has errors or falls behind its rate. A rate up to 2% over
  the server's limit can still pass, so leave some room.

the search:
  Each setting starts with enough callers to fill every batch twice, up to 256,
  and goes down until two loads meet the budget. The most throughput wins, but
  within 5% of it fewer workers and then smaller batches do. The winner is
  measured again. The callers in the result are a load, and not a setting.

--json prints one object:
  model, version, address, requests, notes, interrupted, p99_budget_ms, best,
  flags (those of serve for the best) and results. Each result has:
  callers, rate, workers, batch_size    what was measured
  calls, seconds, calls_per_second      the calls that succeeded
  latency_ms                            p50, p90, p99, mean and max, or null
  time_ms                               the mean call's time, by its parts
  batch_sizes, mean_batch_size, paths   calls by batch size and by path
  errors, causes                        the calls that failed, and why
  kept_up, unsent                       if the rate held; calls never sent
  complete, unfinished                  false if cut short; calls left running
  bench_cores, bench_bottleneck         bench's own CPU; null, or its limit:
                                        cpu, callers or timing
  meets_budget                          null without --p99

The exit status is 1 if nothing meets --p99, or without it if all of a load's
calls fail. Ctrl-C prints the results so far, and exits with 130."""
_DAY_S = 86400
_FOR_SERVERS = "version", "address", "key_file", "ca_file", "certificate", "server_name"
_FOR_ARCHIVES = "workers", "batch_sizes", "time_limit", "install_requirements"


def make_parser() -> argparse.ArgumentParser:
    usage = "%(prog)s [OPTIONS] NAME [[INPUT=]FILE]..."
    parser = argparse.ArgumentParser(
        "tensorferry bench",
        usage,
        _HELP,
        _DETAILS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    seconds = _number(_DAY_S)
    add = parser.add_argument
    add("name", metavar="NAME", help="a running model's name, or a .mar file")
    add("words", metavar="[INPUT=]FILE", nargs="*", default=[], help=_FILES_HELP)
    add("--p99", type=_number(10**8), metavar="MS", help="the budget; exit with 1 if none meets it")
    add("--json", action="store_true", help="print the results as JSON")
    add("--chart", type=_chart, metavar="FILE", help="also draw them in this .svg or .png file")

    add = parser.add_argument_group("the load").add_argument
    add(
        "--callers",
        type=_several(_whole(1, 1024)),
        metavar="N,...",
        help="concurrent callers, each number measured in turn (default: 1,4,16); with --rate, "
        "the most calls in flight (default: 64)",
    )
    add(
        "--rate",
        type=_several(_number(10**9)),
        metavar="N,...",
        help="make this many calls a second, and count latency from when each was due",
    )
    add("--seconds", type=seconds, metavar="S", help="for each load (default: 5, or 3 for a .mar)")
    add(
        "--warmup",
        type=_checked(f"a number from 0 to {_DAY_S:,}", lambda s: 0 <= s <= _DAY_S, float),
        metavar="S",
        help="seconds of unmeasured calls before each load (default: a fifth of --seconds)",
    )

    add = parser.add_argument_group("the calls").add_argument
    add("--shape", type=_shape, action="append", metavar="INPUT=N,...", help="of a made-up input")
    add("--dtype", type=_dtype, metavar="DTYPE", help="cast the files' tensors to this dtype")
    add("--raw", action="store_true", help="send files as they are, to a handler of another kind")
    add("--timeout", type=seconds, default=30, metavar="S", help="for each call (default: 30)")
    add("--retries", type=_whole(0, 100), default=0, metavar="N", help="for each call (default: 0)")
    add("--direct", action="store_true", help="fail, with the reason, if calls cannot be direct")
    add("--no-direct", action="store_true", help="send every call by gRPC")
    add("--no-shared-memory", action="store_true", help="call as another host would")

    add = parser.add_argument_group("for a running model").add_argument
    add("--version", help="the model's version, if not the default one")
    add("--address", type=_address, metavar="HOST:PORT", help="(default: localhost:7070)")
    add("--key-file", type=_file, metavar="FILE", help="the server's key, if it is not found")
    add("--ca-file", type=_file, metavar="FILE", help="use TLS, and trust these PEM certificates")
    add("--certificate", type=_file, metavar="FILE", help="your certificate and its key, as PEM")
    add("--server-name", metavar="NAME", help="the name in the certificate, if not the host's")

    add = parser.add_argument_group("for an archive").add_argument
    add(
        "--workers",
        type=_several(_whole(1, 64)),
        metavar="N,...",
        help="the numbers of workers to try (default: 1,2,4, up to the number of cores)",
    )
    add(
        "--batch-sizes",
        type=_several(_whole(1, 4096)),
        metavar="N,...",
        help="the batch sizes to try (default: 1,4,16, and the archive's)",
    )
    add("--time-limit", type=seconds, metavar="S", help="for the whole search (default: 300)")
    add("--install-requirements", action="store_true", help="let pip install what it requires")
    return parser


def parse(arguments: Sequence[str]) -> Options:
    """The flags, and also `archive`, `files` and `named`. Exits with 2 on a bad one."""
    parser = make_parser()
    options = parser.parse_intermixed_args(arguments)
    try:
        options.files, options.named = split_words(options.words)
    except InvalidInput as error:
        parser.error(str(error))
    is_archive = options.name.lower().endswith(".mar") or "/" in options.name
    options.archive = Path(options.name) if is_archive else None
    options.seconds = options.seconds or (3 if is_archive else 5)
    options.warmup = options.seconds / 5 if options.warmup is None else options.warmup
    if is_archive:
        options.time_limit = options.time_limit or 300
    else:
        options.address = options.address or "localhost:7070"
    if problem := next(_problems(options), None):
        parser.error(problem)
    return options


def client_options(options: Options) -> dict[str, Any]:
    """The arguments for `Client`, other than the server's address and credentials."""
    return {
        "timeout": options.timeout,
        "retries": options.retries,
        "direct": True if options.direct else False if options.no_direct else None,
        "shared_memory": False if options.no_shared_memory else None,
    }


def _problems(options: Options) -> Iterator[str]:
    running = "to measure a running model, give its name"
    if options.archive is None:
        for flag in _given(options, _FOR_ARCHIVES):
            yield f"{flag} is for trying settings on an archive; give a .mar file as the NAME"
    else:
        if not os.path.isfile(options.archive):  # noqa: PTH113 (Path raises on a long name)
            yield f"there is no archive {printable(options.name)}"
        for flag in _given(options, _FOR_SERVERS):
            yield f"an archive gets a server of its own, so it takes no {flag}; {running}"
        if options.p99 is None:
            yield f"to choose an archive's settings, give a budget, such as --p99 50; {running}"
        if options.seconds + options.warmup >= options.time_limit:
            yield f"a --time-limit of {options.time_limit:g} s is too short for --seconds"
    if not (options.files or options.named):
        for flag in _given(options, ["raw", "dtype"]):
            yield f"{flag} is for files; give one"
    elif options.shape:
        yield "--shape is for requests that are made up, and files keep their shapes"
    if options.raw and options.dtype:
        yield "--raw sends files as they are, so it takes no --dtype"
    if options.raw and options.files and "data" in options.named:
        yield "--raw sends each FILE as the field data, so leave out data="
    if options.direct and options.no_direct:
        yield "--direct and --no-direct contradict each other"
    if options.rate and options.callers and len(options.callers) > 1:
        yield "with --rate, --callers is the most calls in flight; give one number"
    if options.chart and not is_installed("matplotlib"):
        yield "--chart needs matplotlib, which is not installed; run `pip install matplotlib`"


def _given(options: Options, names: Sequence[str]) -> list[str]:
    return [f"--{name.replace('_', '-')}" for name in names if getattr(options, name)]


def _checked(expected: str, is_valid: Callable[[Any], object], convert: Parse = str) -> Parse:
    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError, OSError):
            if is_valid(value := convert(text)):
                return value
        raise argparse.ArgumentTypeError(f"expected {expected}, got {quoted(text)}")

    return parse


def _number(most: int) -> Parse:
    return _checked(f"a number above 0, up to {most:,}", lambda n: 1e-6 <= n <= most, float)


def _whole(least: int, most: int) -> Parse:
    return _checked(f"a whole number from {least} to {most:,}", lambda n: least <= n <= most, int)


def _several(parse_one: Parse) -> Parse:
    check = _checked(
        "one number, or several with commas only between numbers, such as 10,100,1000",
        lambda text: not re.search(",,|,0[0-9]", text),  # or 1,000 would be 1 and 0
    )
    return lambda text: list(dict.fromkeys(map(parse_one, check(text).split(","))))


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    pattern = re.compile(r"(.+=)?[0-9]{1,10}([,x][0-9]{1,10}){0,31}")
    check = _checked("INPUT=SIZES, such as input_ids=1,128", pattern.fullmatch)
    name, _, sizes = check(text).rpartition("=")
    return name, tuple(map(int, re.split("[,x]", sizes)))


def _dtype(text: str) -> Any:
    expected = f"a dtype such as float32{suggestion(text, BY_NAME)}"
    return _checked(expected, lambda name: name in BY_NAME)(text)


def _can_be_chart(path: Path) -> bool:
    can_be_written = os.access(f"{path.parent}/.", os.W_OK) and not path.is_dir()
    return can_be_written and path.suffix.lower() in (".svg", ".png")


_chart = _checked("a name that ends in .svg or .png, in a writable folder", _can_be_chart, Path)
_file = _checked(
    "a file that can be read", lambda p: os.access(p, os.R_OK) and not p.is_dir(), Path
)
_address = _checked("HOST:PORT, such as localhost:7070", re.compile("(?!https?:).").match)
