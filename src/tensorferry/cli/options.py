"""Options that several commands share."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from tensorferry.cli.handler_file import file_of
from tensorferry.wire.dtypes import BY_NAME

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


class _Place(click.Path):
    """[NAME=]PATH, or FILE.py[:CLASS]. The value keeps those parts."""

    def convert(self, value: Any, param: Any, ctx: Any) -> Path:
        from tensorferry.engines.archives import Place

        super().convert(Place.of(file_of(value)).path, param, ctx)
        return Path(value)


PLACE = _Place(exists=True)


def _workers(text: object) -> int | tuple[int, int]:
    """A number of workers, or the least and the most, such as 0-4."""
    if match := re.fullmatch("([0-9]{1,9})(?:-([0-9]{1,9}))?", str(text)):
        least = int(match[1])
        most = int(match[2] or least)
        if most >= max(least, 1):
            return (least, most) if match[2] else least
    raise click.BadParameter(f"expected 1 or more, or a range such as 0-4, got {text}")


WORKERS = click.types.FuncParamType(_workers)
WORKERS.name = "N|MIN-MAX"
_CONNECTION = [
    click.option(
        "--address", default="localhost:7070", show_default=True, help="The server's gRPC address."
    ),
    click.option(
        "--key-file", type=FILE, help="A file with the server's key, if not found automatically."
    ),
    click.option("--ca-file", type=FILE, help="Use TLS, and trust these PEM certificates."),
    click.option("--certificate", type=FILE, help="A PEM file with your certificate and its key."),
    click.option(
        "--server-name", help="The name in the certificate, if it differs from the host's."
    ),
]
_MODEL = [
    click.option(
        "--example",
        "examples",
        multiple=True,
        type=FILE,
        help="Example requests: an image, a TF Serving warmup file, or any other file that inspect "
        "reads. Repeatable.",
    ),
    click.option(
        "--weights", type=FILE, help="A state dict or safetensors, for a MODEL in a .py file."
    ),
    click.option(
        "--weights-key", help="Where in a checkpoint the weights are, if several would fit."
    ),
    click.option(
        "--extra-file",
        "extra_files",
        multiple=True,
        type=click.Path(exists=True, path_type=Path),
        help="A file or folder that the handler or the model needs. Repeatable.",
    ),
    click.option("--requirements", type=FILE, help="A pip requirements file, which serve checks."),
    click.option(
        "--batching",
        type=click.Choice(["auto", "always", "never"]),
        help="Whether requests share a forward pass. With auto, they do if a test finds it safe.",
    ),
    click.option("--method", help="Call this method instead of forward."),
    click.option(
        "--dtype",
        type=click.Choice(["float16", "bfloat16", "float32"]),
        help="Run the model in this dtype.",
    ),
    click.option("--compile", is_flag=True, default=None, help="Use torch.compile."),
    click.option(
        "--gradients",
        is_flag=True,
        default=None,
        help="Let the model use autograd during inference.",
    ),
    click.option("--config", type=FILE, help="The model's YAML, for every other setting."),
    click.option("--version", help="The model's version.  [default: 1.0]"),
]
dtype_option = click.option(
    "--dtype",
    type=click.Choice(list(BY_NAME)),
    metavar="DTYPE",
    help="Cast tensors to this dtype, such as float32. Only decimals may be rounded.",
)
pick_option = click.option(
    "--pick", metavar="PATH", help="Take only this part, such as logits or states.0."
)
version_option = click.option("--version", help="The model's version, if not the default one.")
batch_size_option = click.option(
    "--batch-size", type=click.IntRange(1), help="Override the archive's batch size."
)
install_option = click.option(
    "--install-requirements", is_flag=True, help="Let pip install what the archives require."
)


def connection_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_CONNECTION):
        command = option(command)
    return command


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    """What goes into an archive, for `pack` and for `serve handler.py`."""
    for option in reversed(_MODEL):
        command = option(command)
    return command


def chosen(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that the user has given."""
    return {name: value for name, value in options.items() if value not in (None, ())}


def client_arguments(
    address: str,
    key_file: Path | None,
    ca_file: Path | None,
    certificate: Path | None,
    server_name: str | None,
) -> dict[str, Any]:
    if not address or address.startswith(("http:", "https:")):
        raise click.BadParameter(
            "expected HOST:PORT, such as localhost:7070", param_hint="--address"
        )
    options = {"grpc.ssl_target_name_override": server_name} if server_name else {}
    tls = {"credentials": ca_file, "certificate": certificate}
    return {"address": address, "key_file": key_file, **tls, "options": options}
