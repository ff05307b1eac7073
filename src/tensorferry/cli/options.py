"""What several commands take: files to read, and the way to a server."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from tensorferry.wire.dtypes import BY_NAME

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_CONNECTION = [
    click.option("--address", default="localhost:7070", show_default=True, help="The gRPC port."),
    click.option("--key-file", type=FILE, help="TorchServe's key_file.json, if it is not found."),
    click.option("--ca-file", type=FILE, help="Use TLS, and trust these PEM certificates."),
    click.option("--server-name", help="The name in the certificate, if it is not the address's."),
]
dtype_option = click.option(
    "--dtype",
    type=click.Choice(list(BY_NAME)),
    metavar="DTYPE",
    help="Cast to this, such as float32. Only floats may be rounded.",
)
pick_option = click.option(
    "--pick", metavar="PATH", help="Take only this part, such as logits or states.0."
)
version_option = click.option("--version", help="The model's version, if not the default one.")
batch_size_option = click.option(
    "--batch-size", type=click.IntRange(1), help="In place of the one that was packed."
)
install_option = click.option(
    "--install-requirements", is_flag=True, help="Let pip install what the archives require."
)


def connection_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_CONNECTION):
        command = option(command)
    return command


def client_arguments(
    address: str, key_file: Path | None, ca_file: Path | None, server_name: str | None
) -> dict[str, Any]:
    if not address or address.startswith(("http:", "https:")):
        raise click.BadParameter(
            "expected HOST:PORT, such as localhost:7070", param_hint="--address"
        )
    options = {"grpc.ssl_target_name_override": server_name} if server_name else {}
    return {"address": address, "key_file": key_file, "credentials": ca_file, "options": options}
