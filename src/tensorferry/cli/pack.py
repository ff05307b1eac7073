"""tensorferry pack"""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any

import click

from tensorferry.cli.inspect import describe_archive
from tensorferry.cli.options import FILE


@click.command()
@click.argument("model", required=False)
@click.option("--name", required=True, help="The name by which clients call the model.")
@click.option(
    "--example",
    "examples",
    multiple=True,
    type=FILE,
    help="Example requests: an image, a TF Serving warmup file, or any other file that inspect "
    "reads. Repeatable.",
)
@click.option(
    "--weights", type=FILE, help="A state dict or safetensors, for a MODEL in a .py file."
)
@click.option("--weights-key", help="Where in a checkpoint the weights are, if several would fit.")
@click.option("--handler", metavar="FILE", help="A handler of your own: my.py or my.py:Class.")
@click.option(
    "--extra-file",
    "extra_files",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="A file or folder that the handler or the model needs. Repeatable.",
)
@click.option("--requirements", type=FILE, help="A pip requirements file, which serve checks.")
@click.option("--batch-size", type=click.IntRange(1), help="Requests in a batch.  [default: 1]")
@click.option(
    "--batching",
    type=click.Choice(["auto", "always", "never"]),
    help="Whether requests share a forward pass. With auto, a test decides whether that is safe.",
)
@click.option("--method", help="Call this method instead of forward.")
@click.option(
    "--dtype",
    type=click.Choice(["float16", "bfloat16", "float32"]),
    help="Run the model in this dtype.",
)
@click.option("--compile", is_flag=True, default=None, help="Use torch.compile.")
@click.option(
    "--gradients", is_flag=True, default=None, help="Let the model use autograd during inference."
)
@click.option("--config", type=FILE, help="The model's YAML, for every other setting.")
@click.option("--version", default="1.0", show_default=True, help="The model's version.")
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

    archive = packing.pack(model, **options)
    click.echo(describe_archive(read_archive(archive)))
    click.echo(f"\nServe it with: tensorferry serve {shlex.quote(str(archive))}")
