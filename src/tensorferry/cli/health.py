"""tensorferry health"""

from __future__ import annotations

import contextlib
from typing import Any

import click

from tensorferry.cli.options import client_arguments, connection_options, version_option
from tensorferry.errors import printable


@click.command()
@click.argument("name", default="")
@version_option
@click.option(
    "--timeout", type=click.FloatRange(0), default=5, show_default=True, help="Seconds to wait."
)
@connection_options
def health(name: str, version: str | None, timeout: float, **connection: Any) -> None:
    """Exit with 0 if the model NAME is ready, or with no NAME the whole server, and else with 1."""
    from tensorferry.client.health import Prober

    with contextlib.closing(Prober(**client_arguments(**connection))) as prober:
        prober.check(name, version, timeout)
    click.echo(f"{printable(name) or 'the server'} is healthy")
