"""The command line of bench in tensorferry-client, which has no click."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from tensorferry.bench.command import run
from tensorferry.bench.options import FLAGS, HELP, UsageError, checked
from tensorferry.errors import Error, with_flags


def main(arguments: Sequence[str]) -> NoReturn:
    parser = argparse.ArgumentParser(
        "tensorferry bench",
        usage="%(prog)s [OPTIONS] NAME [[INPUT=]FILE]...",
        description=HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("name", metavar="NAME", help=argparse.SUPPRESS)
    parser.add_argument("words", nargs="*", default=[], help=argparse.SUPPRESS)
    for flag in FLAGS:
        if flag.metavar:
            action = "append" if flag.repeats else "store"
            parser.add_argument(flag.spelled, action=action, metavar=flag.metavar, help=flag.help)
        else:
            parser.add_argument(flag.spelled, action="store_true", help=flag.help)
    given = parser.parse_intermixed_args(arguments)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        sys.exit(run(checked(given.name, given.words, vars(given))))
    except UsageError as error:
        parser.error(str(error))
    except Error as error:
        sys.exit(f"Error: {with_flags(str(error))}")
