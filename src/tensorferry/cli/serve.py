"""tensorferry serve"""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tensorferry.cli import options as shared
from tensorferry.cli.handler_file import HandlerFile, file_of
from tensorferry.cli.options import FILE, PLACE, WORKERS, batch_size_option, install_option
from tensorferry.errors import Error, printable, with_flags

if TYPE_CHECKING:
    from tensorferry.engines.server import Server

_CONFIG_VARIABLE = "TS_CONFIG_FILE"
_POLL_S = 0.2


def _errors_in_log_format(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**options: Any) -> None:
        from tensorferry.engines.logs import json_line

        try:
            command(**options)
        except Error as error:
            if options["log_format"] != "json":
                raise
            click.echo(json_line(with_flags(str(error)), "ERROR"), err=True)
            sys.exit(1)

    return run


@click.command()
@click.argument("archives", metavar="[[NAME=]ARCHIVE]...", nargs=-1, type=PLACE)
@click.option(
    "--workers",
    type=WORKERS,
    help="Workers for each model. With a range such as 0-4 they follow the load, and from 0 a "
    "model loads at its first call.  [default: the archive's, or 1]",
)
@click.option(
    "--idle-timeout",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="With a range of workers, how long a spare one stays.  [default: 300]",
)
@click.option(
    "--state-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Keep deploys, rollbacks and the like in this file.  [default: beside the archives]",
)
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    show_default=True,
    help="With json, each line of the log is one object.",
)
@batch_size_option
@click.option(
    "--default-version",
    "defaults",
    multiple=True,
    metavar="NAME=VERSION",
    help="The version for calls that name none. Repeatable.  [default: the highest]",
)
@click.option("--reload", is_flag=True, help="Load a model again whenever its files change.")
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    help="The port for gRPC and the direct protocol.  [default: 7070, if free]",
)
@click.option(
    "--http-port", type=click.IntRange(1, 65535), help="The HTTP port.  [default: 8080, if free]"
)
@click.option("--host", help="Take calls on this address, such as 0.0.0.0.  [default: 127.0.0.1]")
@click.option(
    "--key-file",
    type=FILE,
    help="A file with the inference key.  [default: TENSORFERRY_KEY, or new]",
)
@click.option(
    "--ts-config",
    type=FILE,
    help="Take settings from this config.properties, or from a snapshot file of TorchServe's. "
    "$$NAME$$ in it stands for an environment variable, and paths start from the current folder.",
)
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a line of config.properties. Repeatable.",
)
@click.option("--no-shared-memory", is_flag=True, help="Never pass tensors through shared memory.")
@click.option("--no-direct", is_flag=True, help="Offer no direct protocol, only gRPC and HTTP.")
@install_option
@click.option(
    "--engine",
    type=click.Choice(["native", "torchserve", "ray"]),
    help="The server that runs the models.  [default: native, unless only TorchServe can]",
)
@click.option(
    "--ray-address", metavar="HOST:PORT", help="Join this Ray cluster; auto finds a running one."
)
@click.option(
    "--cloud",
    type=click.Choice(["sagemaker", "vertex"]),
    help="Run as that platform's container: its port, routes and model, on every address, and "
    "with no key.",
)
@click.option("--model", help="With a handler's file: the model, as pack takes it.")
@click.option("--name", help="With a handler's file: the model's name.  [default: the file's]")
@shared.model_options
@_errors_in_log_format
def serve(
    archives: tuple[Path, ...],
    workers: int | tuple[int, int] | None,
    idle_timeout: float | None,
    state_file: Path | None,
    log_format: str,
    batch_size: int | None,
    defaults: tuple[str, ...],
    reload: bool,
    port: int | None,
    http_port: int | None,
    host: str | None,
    key_file: Path | None,
    ts_config: Path | None,
    settings: tuple[str, ...],
    no_shared_memory: bool,
    no_direct: bool,
    install_requirements: bool,
    engine: str | None,
    ray_address: str | None,
    cloud: str | None,
    **model_options: Any,
) -> None:
    """Serve archives, or folders of them, in the foreground.

    An ARCHIVE is a .mar, a .tar.gz or an unpacked one, and NAME= serves it under another name.
    With none, the settings say what to serve. A handler's file (my.py or my.py:Class) is served
    without packing, and takes the options from --model on.
    """
    given = _pairs(settings, "KEY=VALUE", "--set")
    default_versions = _pairs(defaults, "NAME=VERSION", "--default-version")
    from tensorferry.engines import clouds, launch, store
    from tensorferry.engines import settings as server_settings
    from tensorferry.engines.archives import find_archives, listed_models
    from tensorferry.engines.logs import as_json, is_front_warning, note_in
    from tensorferry.engines.manage.reloading import HandlerReloader, StoreReloader
    from tensorferry.engines.server import Options

    def tell(text: str, *, err: bool = True) -> None:
        for line in text.splitlines():
            click.echo(as_json(line) if log_format == "json" else line, err=err)

    if not (ts_config or archives or "model_store" in given) and os.environ.get(_CONFIG_VARIABLE):
        ts_config = FILE(os.environ[_CONFIG_VARIABLE])
    from_file = server_settings.read_file(ts_config) if ts_config else {}
    contract = clouds.contract_of(cloud) if cloud else None
    from_cloud = contract.settings() if contract else {}
    chosen = launch.overrides({**from_cloud, **from_file, **given}, port, http_port)
    if contract and not archives:
        archives = (click.get_current_context().with_resource(contract.model_folder(host)),)
    reloader: HandlerReloader | StoreReloader
    if handler := _handler_file(archives, shared.chosen(model_options)):
        if state_file:
            raise Error("--state-file needs archives, as a handler's file has no lasting one")
        reloader = HandlerReloader(
            handler.sources, handler.write, tell, install=install_requirements
        )
        found = find_archives([handler.write()])
    else:
        reloader = StoreReloader(archives, default_versions, tell, install=install_requirements)
        found = find_archives(archives, chosen)
        reloader.start(found)
    ready = threading.Event()

    def show(line: str) -> None:
        if ready.is_set() or log_format == "json" or is_front_warning(line):
            click.echo(line, err=True)
        elif note := note_in(line):
            click.echo(f"{note.model}: {note.text}", err=True)

    options = Options(
        chosen,
        store.choices(workers, batch_size),
        default_versions,
        engine=engine,
        host=host,
        key=key_file,
        shared_memory=not no_shared_memory,
        direct=not no_direct,
        install=install_requirements,
        ray_address=ray_address,
        idle_timeout=idle_timeout,
        state_file=state_file,
        state_beside=None if handler else archives,
        reloads=reload,
        log_format=log_format,
        usual_ports=True,
        on_line=show,
    )
    if contract:
        options = contract.applied(options, found)
    if reload:
        if not archives:
            raise Error("--reload needs the archives, or their folder, on the command line")
        if chosen.get("model_snapshot"):
            raise Error("--reload follows the archives, so it takes no setting model_snapshot")
        if listed_models(chosen) is not None:
            raise Error("--reload follows the archives, so it takes no list in load_models")
        if engine not in (None, "native"):
            raise Error("--reload needs the native engine; or develop with tensorferry.load")
        server_settings.check_model_api(server_settings.resolve(chosen, usual_ports=False))
        options = dataclasses.replace(options, engine="native")
    with launch.start(found, launch.with_workflows(archives, options)) as server:
        names = ", ".join(server._defaults) or "no models"
        tell(printable(f"Starting {server._title} with {names} ..."))
        server._await_models(None)
        server_settings.release_usual_ports()
        usual = server_settings.tuned()[server_settings.GRPC_PORT]
        wanted_usual = options.usual_ports and server_settings.GRPC_PORT not in chosen
        if wanted_usual and not ray_address and not server.address.endswith(f":{usual}"):
            # Callers that give no address reach the other server, perhaps with an older model.
            tell(f"warning: port {usual} is taken, so callers have to use {server.address}")
        tell(_banner(server), err=False)
        ready.set()
        try:
            while server._process.is_running():
                time.sleep(_POLL_S)
                if reload:
                    reloader.poll(server._folder)
        except (KeyboardInterrupt, SystemExit):
            if server.engine != "native":  # the others say much as they stop
                ready.clear()
            tell("Stopping ...")
        else:
            raise Error(f"{server._title} has exited by itself")


def _handler_file(places: tuple[Path, ...], options: dict[str, Any]) -> HandlerFile | None:
    context = click.get_current_context()
    if not any(file_of(place).suffix == ".py" for place in places):
        if flags := [each.opts[0] for each in context.command.params if each.name in options]:
            raise click.UsageError(f"{flags[0]} goes with a handler's file; an archive has its own")
        return None
    if not file_of(places[0]).exists():
        raise click.UsageError("give the name for a handler's file as --name")
    if len(places) > 1:
        raise click.UsageError("a handler's file is served alone; pack it to serve it with others")
    folder = context.with_resource(tempfile.TemporaryDirectory(prefix="tensorferry-draft-"))
    return HandlerFile(places[0], options, Path(folder))


def _banner(server: Server) -> str:
    from tensorferry.client.loopback import is_loopback
    from tensorferry.files.mar import version_order

    is_found = server._links and is_loopback(server.address)
    has_keys = server.key_file.exists()
    key = "" if is_found or not has_keys else f', key_file="{server.key_file}"'
    key += ", credentials=..." if server._tls else ""
    first = next((archive.name for archive in server._archives), "MODEL")
    lines = [
        f"Ready: gRPC on {server.address}, HTTP on {server.http_address}",
        f"Keys: {server.key_file if has_keys else 'off'}",
        f'    tensorferry.Client("{server.address}"{key}).predict("{first}", x)',
        *server._banner_lines(),
    ]
    for name, default in server._defaults.items():
        others = {archive.version for archive in server._archives if archive.name == name}
        listed = ", ".join(sorted(others - {default}, key=version_order))
        rest = f"; also loaded: {listed}" if listed else ""
        lines.append(f"{name}: version {default} is the default{rest}")
    return "\n".join(map(printable, lines))


def _pairs(words: tuple[str, ...], form: str, option: str) -> dict[str, str]:
    if malformed := [word for word in words if "=" not in word]:
        raise click.BadParameter(f"expected {form}, got {malformed[0]}", param_hint=option)
    return dict(word.split("=", 1) for word in words)
