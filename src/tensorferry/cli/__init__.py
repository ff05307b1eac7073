"""The `tensorferry` command. Each subcommand imports what it needs, as torch takes seconds."""

import signal
import sys
from typing import Any

import click

from tensorferry import Error, __version__
from tensorferry.cli.convert import convert
from tensorferry.cli.health import health
from tensorferry.cli.inspect import inspect
from tensorferry.cli.manage import deploy, remove, rollback, scale, status
from tensorferry.cli.pack import pack
from tensorferry.cli.predict import predict
from tensorferry.cli.serve import serve
from tensorferry.errors import with_flags


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        # Raise SystemExit on these, to clean up as on Ctrl-C. Under nohup, SIGHUP stays ignored.
        for number in filter(None, (signal.SIGTERM, getattr(signal, "SIGHUP", None))):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: sys.exit(128 + number))
        try:
            return super().invoke(ctx)
        except Error as error:
            if ctx.params["verbose"]:
                click.echo("\n".join(getattr(error, "__notes__", [])), err=True)
            raise click.ClickException(with_flags(str(error))) from None


@click.command(
    add_help_option=False,
    context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False},
)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def bench(arguments: tuple[str, ...]) -> None:
    """Measure a model's speed, or choose its settings."""
    from tensorferry.bench import command  # which has its own parser, to run without click too

    sys.exit(command.main(arguments))


_FOR_FILES = [pack, inspect, convert]
_FOR_SERVERS = [serve, deploy, rollback, scale, remove, status]
_FOR_CALLERS = [predict, bench, health]


@click.group(cls=_Commands, commands=[*_FOR_FILES, *_FOR_SERVERS, *_FOR_CALLERS])
@click.version_option(__version__)
@click.option("--verbose", "-v", is_flag=True, help="With an error, show the worker's traceback.")
def main(verbose: bool) -> None:
    """Serve PyTorch models, and call them with tensors as raw bytes."""
