"""tensorferry pack"""

from __future__ import annotations

import shlex
from typing import Any

import click

from tensorferry.cli.inspect import describe_archive
from tensorferry.cli.options import chosen, model_options


def _state(context: object, option: object, given: tuple[str, ...]) -> Any:
    if not given or given == ("shared",):
        return given and given[0]
    links = [each.split("=") for each in given]
    if any(len(link) != 2 for link in links):
        raise click.BadParameter("expected shared, or INPUT=OUTPUT for each input")
    return dict(links)


@click.command()
@click.argument("model", required=False)
@click.option("--name", required=True, help="The name by which clients call the model.")
@click.option("--handler", metavar="FILE", help="A handler of your own: my.py or my.py:Class.")
@click.option("--batch-size", type=click.IntRange(1), help="Requests in a batch.  [default: 1]")
@model_options
@click.option(
    "--state",
    multiple=True,
    metavar="INPUT=OUTPUT|shared",
    callback=_state,
    help="Feed an output back as an input, in each caller's session. Repeatable. With shared, all "
    "callers share the state that the model keeps in itself.",
)
@click.option(
    "--uses", multiple=True, metavar="NAME", help="A model that the handler calls. Repeatable."
)
@click.option(
    "--store", default="model_store", show_default=True, help="The folder for the archive."
)
@click.option(
    "--force", is_flag=True, help="Replace a file that is in the archive's way in the store."
)
def pack(model: str | None, **options: Any) -> None:
    """Make a model archive, and check that it loads and answers.

    MODEL is a TorchScript, .pt2 or ONNX file, a class (model.py or model.py:Class), or a Hugging
    Face folder or name (OWNER/MODEL or OWNER/MODEL@REVISION). Leave it out if the handler loads its
    own model.
    """
    from tensorferry.archive import packing
    from tensorferry.files.mar import read_archive

    archive = packing.pack(model, **chosen(options))
    click.echo(describe_archive(read_archive(archive)))
    click.echo(f"\nServe it with: tensorferry serve {shlex.quote(str(archive))}")
