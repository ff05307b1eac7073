"""tensorferry serve"""

from __future__ import annotations

import re
import threading
import time
from pathlib import Path

import click

from tensorferry.errors import Error


@click.command()
@click.argument("archives", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--workers", type=click.IntRange(1), help="Processes for each model.  [default: 1]")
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
@click.option(
    "--install-requirements", is_flag=True, help="Let pip install what the archives require."
)
def serve(
    archives: tuple[Path, ...],
    workers: int | None,
    port: int | None,
    settings: tuple[str, ...],
    no_shared_memory: bool,
    no_direct: bool,
    direct_ports: str | None,
    install_requirements: bool,
) -> None:
    """Run TorchServe in the foreground, on .mar files or folders of them."""
    if malformed := [setting for setting in settings if "=" not in setting]:
        raise click.BadParameter(f"expected KEY=VALUE, got {malformed[0]}", param_hint="--set")
    from tensorferry.client.grpc.auth import published_key_file
    from tensorferry.server import launch
    from tensorferry.server.environment import prepare_environment

    found = launch.find_archives(archives)
    chosen = launch.overrides(workers, port, dict(s.split("=", 1) for s in settings))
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
        shared_memory=not no_shared_memory,
        direct=not no_direct,
        direct_ports=direct_ports,
        usual_ports=True,
        on_line=show,
    ) as server:
        server._await_models(None)
        finds_key = published_key_file(int(server.address.rpartition(":")[2])).exists()
        key = "" if finds_key else f', key_file="{server.key_file}"'
        key += ", credentials=..." if server._tls else ""
        click.echo(f"Ready: gRPC on {server.address}, HTTP on {server.http_address}")
        click.echo(f"Keys: {server.key_file}")
        click.echo(f'    tensorferry.Client("{server.address}"{key}).predict("{names[0]}", x)')
        ready.set()
        try:
            while server._process.is_running():
                time.sleep(0.2)
        except (KeyboardInterrupt, SystemExit):
            ready.clear()
            click.echo("Stopping ...", err=True)
        else:
            raise Error("TorchServe exited by itself")
