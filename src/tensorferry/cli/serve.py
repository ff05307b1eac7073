"""tensorferry serve"""

from __future__ import annotations

import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tensorferry.cli.options import batch_size_option, install_option
from tensorferry.errors import Error, printable

if TYPE_CHECKING:
    from tensorferry.server.base import Server

_POLL_S = 0.25


@click.command()
@click.argument("archives", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--workers",
    type=click.IntRange(1),
    help="Workers for each model.  [default: the archive's, or 1]",
)
@batch_size_option
@click.option(
    "--default-version",
    "defaults",
    multiple=True,
    metavar="NAME=VERSION",
    help="The version for calls that name none. Repeatable.  [default: the highest]",
)
@click.option("--reload", is_flag=True, help="Serve an archive again whenever it changes.")
@click.option(
    "--port", type=click.IntRange(1, 65535), help="The gRPC port.  [default: 7070, if free]"
)
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a line of TorchServe's config.properties. Repeatable.",
)
@click.option("--no-shared-memory", is_flag=True, help="Never pass tensors through shared memory.")
@click.option("--no-direct", is_flag=True, help="Pass every call through TorchServe's frontend.")
@click.option(
    "--direct-ports",
    metavar="FIRST-LAST",
    help="Let other hosts call workers directly, on these ports: one for each worker.",
)
@install_option
@click.option(
    "--engine",
    type=click.Choice(["torchserve", "ray"]),
    default="torchserve",
    show_default=True,
    help="The server that runs the models.",
)
@click.option(
    "--ray-address", metavar="HOST:PORT", help="Join this Ray cluster; auto finds a running one."
)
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
    engine: str,
    ray_address: str | None,
) -> None:
    """Run TorchServe or Ray Serve in the foreground, on .mar files or folders of them."""
    given = _pairs(settings, "KEY=VALUE", "--set")
    default_versions = _pairs(defaults, "NAME=VERSION", "--default-version")
    if reload and engine == "ray":
        raise Error(
            "--reload does not carry over to Ray; develop with TorchServe, or with tensorferry.load"
        )
    from tensorferry.server import launch, store
    from tensorferry.server import settings as server_settings
    from tensorferry.server.archives import find_archives
    from tensorferry.server.logs import note_in
    from tensorferry.server.manage.reloading import Reloader

    reloader = Reloader(archives, default_versions, _tell, install=install_requirements)
    found, chosen = find_archives(archives), launch.overrides(port, given)
    reloader.start(found)
    if reload:
        server_settings.check_model_api(server_settings.resolve(chosen, usual_ports=False))
    ready = threading.Event()

    def show(line: str) -> None:
        if ready.is_set():
            click.echo(line, err=True)
        elif note := note_in(line):
            click.echo(f"{note.model}: {note.text}", err=True)

    with launch.start(
        found,
        chosen,
        engine=engine,
        ray_address=ray_address,
        install=install_requirements,
        sizes=store.choices(workers, batch_size),
        default_versions=default_versions,
        shared_memory=not no_shared_memory,
        direct=not no_direct,
        direct_ports=direct_ports,
        usual_ports=True,
        on_line=show,
    ) as server:
        click.echo(f"Starting {server._engine} with {', '.join(server._defaults)} ...", err=True)
        server._await_models(None)
        _print_banner(server)
        ready.set()
        try:
            while server._process.is_running():
                time.sleep(_POLL_S)
                if reload:
                    reloader.poll(server._folder)
        except (KeyboardInterrupt, SystemExit):
            ready.clear()
            click.echo("Stopping ...", err=True)
        else:
            raise Error(f"{server._engine} exited by itself")


def _print_banner(server: Server) -> None:
    from tensorferry.client.grpc.auth import is_loopback
    from tensorferry.files.mar import version_order

    is_found = server._links and is_loopback(server.address)
    key = "" if is_found else f', key_file="{server.key_file}"'
    key += ", credentials=..." if server._tls else ""
    lines = [
        f"Ready: gRPC on {server.address}, HTTP on {server.http_address}",
        f"Keys: {server.key_file}",
        f'    tensorferry.Client("{server.address}"{key}).predict("{server._archives[0].name}", x)',
        *server._banner_lines(),
    ]
    for name, default in server._defaults.items():
        others = {archive.version for archive in server._archives if archive.name == name}
        listed = ", ".join(sorted(others - {default}, key=version_order))
        rest = f"; also loaded: {listed}" if listed else ""
        lines.append(f"{name}: version {default} is the default{rest}")
    click.echo("\n".join(map(printable, lines)))


def _pairs(words: tuple[str, ...], form: str, option: str) -> dict[str, str]:
    if malformed := [word for word in words if "=" not in word]:
        raise click.BadParameter(f"expected {form}, got {malformed[0]}", param_hint=option)
    return dict(word.split("=", 1) for word in words)


def _tell(text: str) -> None:
    click.echo(text, err=True)
