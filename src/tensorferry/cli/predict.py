"""tensorferry predict"""

from __future__ import annotations

from typing import Any

import click

from tensorferry.cli.options import (
    client_arguments,
    connection_options,
    dtype_option,
    pick_option,
    version_option,
)
from tensorferry.cli.saving import ENDINGS, Destination
from tensorferry.errors import InvalidInput


@click.command()
@click.argument("name")
@click.argument("words", metavar="[INPUT=]FILE...", nargs=-1, required=True)
@click.option(
    "--output",
    metavar="PATH",
    help="Save the answer to this file, or several answers in this folder.",
)
@click.option(
    "--to",
    type=click.Choice(list(ENDINGS), case_sensitive=False),
    help="The format to save in, if --output's name does not show it.  [default: safetensors]",
)
@pick_option
@dtype_option
@version_option
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=30,
    show_default=True,
    help="In seconds, for each request.",
)
@connection_options
@click.option(
    "--raw", is_flag=True, help="Send files as they are, to a handler with formats of its own."
)
def predict(
    name: str,
    words: tuple[str, ...],
    output: str | None,
    to: str | None,
    pick: str | None,
    dtype: str | None,
    version: str | None,
    timeout: float,
    raw: bool,
    **connection: Any,
) -> None:
    """Send files to the model NAME, and show or save its answers.

    Each FILE is a request, in any format that inspect reads. INPUT=FILE gives one input by name;
    several of these make one request, or go with each FILE. Numbers in JSON and CSV take the
    model's dtypes, and other files keep theirs unless --dtype is given. A model that takes bytes
    or text gets the file itself.

    The output's format comes from its name: .safetensors, .npy, .npz, .pt, .pb, .json, or .png
    to draw an image or heatmaps.

    With --raw, for a handler that is not a TensorHandler, each FILE is sent unchanged as the field
    "data", and INPUT=FILE as the field INPUT. The reply is printed or saved unchanged.
    """
    from tensorferry.files.arguments import split_words

    try:
        files, named = split_words(words)
    except InvalidInput as error:
        raise click.UsageError(str(error)) from None
    arguments = client_arguments(**connection)
    if to and output is None:
        raise click.UsageError("--to is the format for --output; give that too")
    if raw and dtype:
        raise click.UsageError("--raw sends files as they are, so it takes no --dtype")
    if raw and files and "data" in named:
        raise click.UsageError("--raw sends each FILE as the field data, so leave out data=")
    destination = None
    if output is not None:
        destination = Destination(output, to, files, list(named.values()), raw=raw)
    from tensorferry.client.blocking import Client

    with Client(**arguments, timeout=timeout) as client:
        if raw:
            from tensorferry.cli.raw import RawPredictor

            RawPredictor(client, name, version, pick, destination).send(files, named)
        else:
            from tensorferry.cli.predicting import Predictor

            Predictor(client, name, version, pick, destination, dtype).send(files, named)
