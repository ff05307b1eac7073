"""`serve`, which chooses an engine, starts a server on it, and waits until that is ready."""

from __future__ import annotations

import dataclasses
import os
import re
import sys
from collections.abc import Mapping, Sequence

from tensorferry.engines import settings as server_settings
from tensorferry.engines import store
from tensorferry.engines.archives import (
    Place,
    check_python,
    find_archives,
    prepare_environment,
    workflow_store,
)
from tensorferry.engines.native import launcher as native
from tensorferry.engines.ray.launcher import RayServer
from tensorferry.engines.server import Options, PathLike, Server
from tensorferry.engines.settings import WORKFLOW_STORE
from tensorferry.engines.torchserve.launcher import TorchServeServer
from tensorferry.errors import Error, listed, printable, quoted
from tensorferry.files.mar import ArchiveFacts
from tensorferry.files.uses import uses_of
from tensorferry.protocol import keys

_HTTP_ADDRESSES = ("inference_address", "management_address", "metrics_address")


def serve(
    *archives: PathLike,
    workers: int | tuple[int, int] | None = None,
    port: int | None = None,
    settings: Mapping[str, object] | None = None,
    shared_memory: bool = True,
    timeout: float | None = None,
    direct: bool = True,
    install_requirements: bool = False,
    batch_size: int | None = None,
    default_versions: Mapping[str, str] | None = None,
    engine: str | None = None,
    ray_address: str | None = None,
    host: str | None = None,
    key: PathLike | None = None,
    idle_timeout: float | None = None,
    state_file: PathLike | None = None,
    log_format: str = "text",
) -> Server:
    """Start a server on free ports, and return once every worker has loaded.

    Each of `archives` is an archive (a .mar, a .tar.gz or an unpacked one) or a folder of them.
    "NAME=ARCHIVE" serves one under another name. With none, the settings say what to serve.
    `workers` and `batch_size` override every archive's own.
    `port` is the gRPC port. `settings` is a dict of what you would give to `--set`, in which None
    restores TorchServe's own default. `direct=False` and `shared_memory=False` turn those fast
    paths off. If a model cannot load, this raises with the worker's own error. `timeout` limits
    the wait, in seconds.

    With a range such as `workers=(0, 4)`, workers follow the load, and a spare one ends after
    `idle_timeout` seconds, by default 300. With none left, a model loads at its next call.

    With a `state_file`, what `deploy`, `rollback`, `scale` and `remove` do holds after a restart.
    With `log_format="json"`, each line of the log is one object.

    A call that names no version gets a model's highest, or the one in `default_versions`.

    `host` is the address on which to take calls, by default loopback. `key` is the inference key,
    or a `Path` to a file that holds it. The default is TENSORFERRY_KEY, or else a new key.

    The archives' requirements are checked first. With `install_requirements`, pip installs those
    that are unmet, in this environment.

    The `engine` is "native", "torchserve" or "ray". The default is the native one, unless an
    archive or a setting needs TorchServe. Ray is a local one, or the cluster at `ray_address`.
    """
    options = Options(
        overrides(settings or {}, port),
        store.choices(workers, batch_size),
        default_versions or {},
        engine=engine,
        host=host,
        key=key,
        shared_memory=shared_memory,
        direct=direct,
        install=install_requirements,
        ray_address=ray_address,
        idle_timeout=idle_timeout,
        state_file=state_file,
        log_format=log_format,
    )
    options = with_workflows(archives, options)
    server = start(find_archives(archives, options.settings), options)
    server._await_models(timeout)
    return server


def start(archives: Sequence[ArchiveFacts], options: Options) -> Server:
    """Start a server, without waiting for its models to load."""
    _check_values(options)
    if options.engine == "ray":
        _refuse_native_options(options, "")
        _refuse_pipelines(archives, "Ray")
        return RayServer(archives, options)
    if options.engine not in (None, "native", "torchserve"):
        engines = '"native", "torchserve" or "ray"'
        raise Error(f"expected the engine to be {engines}, got {quoted(options.engine)}")
    if options.ray_address is not None:
        raise Error('the address of a Ray cluster can be used only with engine="ray"')
    obstacle = options.engine != "torchserve" and native.obstacle(archives, options.settings)
    if obstacle and options.engine == "native":
        raise Error(printable(f"the native server cannot do what is asked: {obstacle}"))
    if not obstacle and options.engine != "torchserve":
        return native.NativeServer(archives, options)
    _refuse_pipelines(
        archives, f"TorchServe, which is needed as {obstacle}" if obstacle else "TorchServe"
    )
    check_python(archives)
    _check_for_torchserve(options, f", and it is needed as {obstacle}" if obstacle else "")
    if obstacle:
        print(printable(f"Using the engine torchserve, as {obstacle}."), file=sys.stderr)
    if unknown := server_settings.unknown_in(options.settings):
        print(server_settings.no_effect_warning(unknown, "TorchServe"), file=sys.stderr)
    prepare_environment(archives, options.settings, install=options.install)
    return TorchServeServer(archives, options)


def overrides(
    settings: Mapping[str, object], port: int | None, http_port: int | None = None
) -> dict[str, object]:
    """The settings in the form that the engines read. The two ports override them all."""
    settings = server_settings.in_plain_form(settings)
    if port is not None:
        settings[server_settings.GRPC_PORT] = port
    if http_port is not None:
        url = {**server_settings.tuned(), **settings}[server_settings.HTTP_ADDRESS]
        settings[server_settings.HTTP_ADDRESS] = re.sub(r"\d+$", str(http_port), str(url))
    return settings


def with_workflows(places: Sequence[PathLike], options: Options) -> Options:
    """Unless another engine is asked for, a store with workflows is the `workflow_store`."""
    if options.engine not in (None, "torchserve") or WORKFLOW_STORE in options.settings:
        return options
    if (folder := workflow_store(list(map(Place.of, places)), options.settings)) is None:
        return options
    print(printable(f"{folder} holds a workflow, so it is the {WORKFLOW_STORE}."), file=sys.stderr)
    return dataclasses.replace(options, settings={**options.settings, WORKFLOW_STORE: folder})


def _check_values(options: Options) -> None:
    if options.log_format not in ("text", "json"):
        raise Error(f'expected log_format to be "text" or "json", got {quoted(options.log_format)}')
    seconds = options.idle_timeout
    if seconds is not None and not (isinstance(seconds, (int, float)) and seconds > 0):
        raise Error(f"expected idle_timeout to be seconds above 0, got {quoted(seconds)}")


def _refuse_native_options(options: Options, why: str) -> None:
    is_given = {
        "a range of workers": "max_workers" in options.sizes,
        "an idle timeout": options.idle_timeout is not None,
        "a state file": options.state_file is not None,
        "limits on sessions": any(
            key in options.settings for key in server_settings.SESSION_LIMITS
        ),
        "a log format": options.log_format != "text",
    }
    if name := next(filter(is_given.get, is_given), None):
        other = "Ray" if options.engine == "ray" else "TorchServe"
        raise Error(printable(f"only the native engine takes {name}. {other} does not{why}"))
    if (path := native.state_path(options)) and path.exists():
        print(printable(f"warning: only the native engine restores {path}"), file=sys.stderr)


def _refuse_pipelines(archives: Sequence[ArchiveFacts], engine: str) -> None:
    for archive in archives:
        if uses := uses_of(archive.config):
            what = f'model "{archive.name}" calls {listed(uses)}'
            raise Error(printable(f"{what}. That works on the native engine, and not on {engine}"))


def _check_for_torchserve(options: Options, why: str) -> None:
    _refuse_native_options(options, why)
    if options.key is not None:
        raise Error(printable(f"TorchServe makes its own keys and takes none{why}"))
    if server_settings.effective_value(options.settings, server_settings.CLIENT_CA):
        raise Error(printable(f"TorchServe cannot ask for client certificates{why}"))
    for key in _HTTP_ADDRESSES:
        if "[" in str(options.settings.get(key)):
            raise Error(printable(f"TorchServe takes no IPv6 address in {key}{why}"))
    if ":" in (options.host or ""):
        raise Error(printable(f"TorchServe takes no IPv6 address as its host{why}"))
    if os.environ.get(keys.VARIABLE):
        print(
            f"warning: TorchServe makes its own keys, and ignores {keys.VARIABLE}", file=sys.stderr
        )
