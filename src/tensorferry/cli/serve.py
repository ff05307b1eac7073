"""tensorferry serve"""

from __future__ import annotations

import re
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tensorferry.cli.options import batch_size_option, install_option
from tensorferry.errors import Error, printable

if TYPE_CHECKING:
    from tensorferry.server.launch import Server

_LOOK_EVERY_S = 0.25


@click.command()
@click.argument("archives", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--workers", type=click.IntRange(1), help="For each model.  [default: the archive's, or 1]"
)
@batch_size_option
@click.option(
    "--default-version",
    "defaults",
    multiple=True,
    metavar="NAME=VERSION",
    help="For calls that name no version. Repeatable.  [default: the highest]",
)
@click.option("--reload", is_flag=True, help="Serve an archive again whenever it changes.")
@click.option("--port", type=click.IntRange(1, 65535), help="For gRPC.  [default: 7070, if free]")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a line of TorchServe's config.properties. Repeatable.",
)
@click.option("--no-shared-memory", is_flag=True, help="Keep all tensors on the wire.")
@click.option("--no-direct", is_flag=True, help="Pass every call through TorchServe's frontend.")
@click.option(
    "--direct-ports",
    metavar="FIRST-LAST",
    help="Let other hosts call workers directly, on these ports: one for each worker.",
)
@install_option
def serve(
    archives: tuple[Path, ...],
    workers: int | None,
    batch_size: int | None,
    defaults: tuple[str, ...],
    reload: bool,
    port: int | None,
    settings: tuple[str, ...],
    no_shared_memory: bool,
    no_direct: bool,
    direct_ports: str | None,
    install_requirements: bool,
) -> None:
    """Run TorchServe in the foreground, on .mar files or folders of them."""
    given = _pairs(settings, "KEY=VALUE", "--set")
    default_versions = _pairs(defaults, "NAME=VERSION", "--default-version")
    from tensorferry.server import launch, store
    from tensorferry.server import settings as server_settings
    from tensorferry.server.environment import prepare_environment
    from tensorferry.server.reloading import Reloader

    reloader = Reloader(archives, default_versions, _tell, install=install_requirements)
    found, chosen = launch.find_archives(archives), launch.overrides(port, given)
    reloader.start(found)
    if reload:
        server_settings.check_model_api(server_settings.resolve(chosen, usual_ports=False))
    prepare_environment(found, chosen, install=install_requirements)
    ready = threading.Event()

    def show(line: str) -> None:
        if ready.is_set():
            click.echo(line, err=True)
        elif decision := re.search(r" W-\d+-(\S+)_\S+-stdout - tensorferry: (.*)", line):
            click.echo(f"{decision[1]}: {decision[2]}", err=True)

    names = list(dict.fromkeys(archive.name for archive in found))
    click.echo(f"Starting TorchServe with {', '.join(names)} ...", err=True)
    with launch.Server(
        found,
        chosen,
        sizes=store.choices(workers, batch_size),
        default_versions=default_versions,
        shared_memory=not no_shared_memory,
        direct=not no_direct,
        direct_ports=direct_ports,
        usual_ports=True,
        on_line=show,
    ) as server:
        server._await_models(None)
        _introduce(server, names, direct_ports)
        ready.set()
        try:
            while server._process.is_running():
                time.sleep(_LOOK_EVERY_S)
                if reload:
                    reloader.look(server._folder)
        except (KeyboardInterrupt, SystemExit):
            ready.clear()
            click.echo("Stopping ...", err=True)
        else:
            raise Error("TorchServe exited by itself")


def _introduce(server: Server, names: list[str], direct_ports: str | None) -> None:
    from tensorferry.client.grpc.auth import published_key_file
    from tensorferry.server.settings import grpc_address

    finds_key = published_key_file(int(server.address.rpartition(":")[2])).exists()
    key = "" if finds_key else f', key_file="{server.key_file}"'
    key += ", credentials=..." if server._tls else ""
    grpc_management = grpc_address(server._settings, "grpc_management_port")
    lines = [
        f"Ready: gRPC on {server.address}, HTTP on {server.http_address}",
        f"Keys: {server.key_file}",
        f'    tensorferry.Client("{server.address}"{key}).predict("{names[0]}", x)',
        f"Management: HTTP on {server.management_address}, gRPC on {grpc_management}",
        f"Metrics: {server.metrics_address}/metrics",
        *([f"Direct calls from other hosts: ports {direct_ports}"] if direct_ports else []),
    ]
    for name in names:
        default = server._management.describe(name)["modelVersion"]
        others = [version for version in server._management.versions(name) if version != default]
        rest = f"; also loaded: {', '.join(others)}" if others else ""
        lines.append(f"{name}: version {default} is the default{rest}")
    click.echo("\n".join(map(printable, lines)))


def _pairs(words: tuple[str, ...], form: str, option: str) -> dict[str, str]:
    if malformed := [word for word in words if "=" not in word]:
        raise click.BadParameter(f"expected {form}, got {malformed[0]}", param_hint=option)
    return dict(word.split("=", 1) for word in words)


def _tell(text: str) -> None:
    click.echo(text, err=True)
