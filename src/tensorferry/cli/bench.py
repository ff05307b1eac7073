"""tensorferry bench"""

from __future__ import annotations

import sys
from typing import Any

import click

from tensorferry.bench.options import FLAGS, HELP, UsageError, checked

_PARAMETERS = [
    click.Argument(["name"]),
    click.Argument(["words"], metavar="[[INPUT=]FILE]...", nargs=-1),
    *(
        click.Option([flag.spelled], help=flag.help, metavar=flag.metavar, multiple=flag.repeats)
        if flag.metavar
        else click.Option([flag.spelled], help=flag.help, is_flag=True)
        for flag in FLAGS
    ),
]


@click.command(params=_PARAMETERS, help=HELP)
def bench(name: str, words: tuple[str, ...], **texts: Any) -> None:
    try:
        options = checked(name, words, texts)
    except UsageError as error:
        raise click.UsageError(str(error)) from None
    from tensorferry.bench.command import run

    sys.exit(run(options))
