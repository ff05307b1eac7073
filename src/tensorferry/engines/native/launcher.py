"""A `Server` on the native engine, whose settings have TorchServe's names."""

from __future__ import annotations

import math
import os
import pickle
import re
import shutil
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from tensorferry import cgroups
from tensorferry.client.loopback import KEY_FILE, is_loopback
from tensorferry.engines import settings as server_settings
from tensorferry.engines.archives import prepare_environment
from tensorferry.engines.info import ServerInfo
from tensorferry.engines.logs import says_ready
from tensorferry.engines.native import config as native
from tensorferry.engines.native.config import Config, Listener
from tensorferry.engines.native.state import restoring
from tensorferry.engines.server import Options, Server
from tensorferry.engines.settings import (
    CLIENT_CA,
    GRPC_PORT,
    HTTP_ADDRESS,
    KEYS_OFF,
    WORKFLOW_STORE,
)
from tensorferry.engines.tree import GRACE_S, ProcessTree, new_folder
from tensorferry.errors import Error, printable, quoted
from tensorferry.files.mar import ArchiveFacts
from tensorferry.front.keys import read_key
from tensorferry.protocol import keys
from tensorferry.protocol.attachments import why_switched_off
from tensorferry.protocol.calls import Limits
from tensorferry.protocol.notices import USUAL_LIMIT_BYTES

_DIRECT_SWITCH = "TENSORFERRY_DIRECT"
_EXIT_S = 5
_IDLE_S = 300
_STOCK_LIMIT_BYTES = 6_553_500
_CORS = {
    "cors_allowed_origin": "access-control-allow-origin",
    "cors_allowed_methods": "access-control-allow-methods",
    "cors_allowed_headers": "access-control-allow-headers",
}
# These tune the Java process, and change nothing that a caller or a handler sees.
_JAVA_TUNING = (
    "async_logging",
    "initial_worker_port",
    "io_ratio",
    "netty_client_threads",
    "number_of_netty_threads",
    "prefer_direct_buffer",
    "use_native_io",
)
# Any other known setting has to keep its value from our config.properties, or else has to be off.
_HONOURED = {
    *_CORS,
    *server_settings.SESSION_LIMITS,
    *(CLIENT_CA, GRPC_PORT, HTTP_ADDRESS, KEYS_OFF),
    "blacklist_env_vars",
    "certificate_file",
    "decode_input_request",
    "default_response_timeout",
    "default_service_handler",
    "default_startup_timeout",
    "default_workers_per_model",
    "enable_envvars_config",
    "enable_grpc_ssl",
    "enable_metrics_api",
    "enable_model_api",
    "grpc_inference_address",
    "grpc_inference_max_connection_age_grace_ms",
    "grpc_inference_max_connection_age_ms",
    "grpc_management_address",
    "grpc_management_port",
    "job_queue_size",
    "limit_max_image_pixels",
    "load_models",
    "management_address",
    "max_request_size",
    "max_response_size",
    "metrics_address",
    "metrics_config",
    "model_snapshot",
    "model_store",
    "models",
    "number_of_gpu",
    "private_key_file",
    "service_envelope",
    "token_expiration_min",
}


class NativeServer(Server):
    engine = native.NAME
    _title = "the native server"

    def __init__(self, archives: Sequence[ArchiveFacts], options: Options) -> None:
        chosen = options.resolved_settings()
        self._tls = server_settings.tls_arguments(chosen)
        archives = [archive._replace(path=archive.path.absolute()) for archive in archives]
        start = _restored(archives, options, chosen)
        _prepare(start, options)
        environment = {name: text for name, text in os.environ.items() if name != keys.VARIABLE}
        decodes = _Settings(chosen).flag("decode_input_request", default=True)
        environment["TS_DECODE_INPUT_REQUEST"] = str(decodes).lower()
        self._ready = ready = threading.Event()

        folder = new_folder()
        try:
            (folder / "store").mkdir()
            config = _config(start, _Settings(chosen), options, folder)
            environment.setdefault("OMP_NUM_THREADS", str(_first_threads(config)))
            (folder / native.CONFIG_FILE).write_bytes(pickle.dumps(config))
            ServerInfo(self.engine, chosen, dict(options.sizes)).write(folder)
            module = ["-u", "-m", "tensorferry.engines.native"]
            command = [sys.executable, *module, str(GRACE_S), options.log_format]
            process = _Front(command, folder, environment, options.on_line, options.log_format)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        process.listeners.append(lambda line: ready.set() if says_ready(line) else None)
        super().__init__(start.archives, start.defaults, chosen, process)
        self._publish_key()
        threading.Thread(target=process.withdraw_keys_at_exit, daemon=True).start()

    def _has_loaded(self) -> bool:
        if self._process.is_running():
            return self._ready.is_set()
        self._process.await_output()
        path = self._folder / native.ERROR_FILE
        raise self._start_failure(path.read_text("utf-8") if path.exists() else None)


class _Front(ProcessTree):
    def withdraw_keys_at_exit(self) -> None:
        """Otherwise clients would send the key to whoever takes the port next."""
        self._launcher.wait()
        (self.folder / KEY_FILE).unlink(missing_ok=True)

    def _stop_gracefully(self, tree: Sequence[psutil.Process], *, drain: bool) -> None:
        if drain:
            self._launcher.terminate()
            self._launcher.wait(GRACE_S + _EXIT_S)


def obstacle(archives: Sequence[ArchiveFacts], settings: Mapping[str, object]) -> str | None:
    """Why only TorchServe can do what is asked, if that is so."""
    unused = _unused(settings)
    if names := [key for key in _not_honoured(settings) if key not in unused]:
        which = f"settings {', '.join(names)} are" if names[1:] else f"setting {names[0]} is"
        return f"the {which} for TorchServe's Java frontend"
    return next(filter(None, map(native.obstacle_in, archives)), None)


def bare_config(settings: Mapping[str, str]) -> Config:
    """For a front that gets its models and its key from elsewhere, as on Ray."""
    start = restoring.Start({}, None, {}, [])
    keyless = {**settings, KEYS_OFF: "true"}
    return _config(start, _Settings(keyless), Options(keyless), Path())


def state_path(options: Options) -> Path | None:
    if options.state_file is not None:
        path = Path(options.state_file)
        return None if path.resolve() == Path(os.devnull) else path
    if options.state_beside is not None:
        return restoring.usual_path(options.state_beside, options.settings)
    return None


def _restored(
    archives: Sequence[ArchiveFacts], options: Options, settings: Mapping[str, str]
) -> restoring.Start:
    path = state_path(options)
    is_ignored = options.reloads and options.state_file is None
    used = None if is_ignored else path
    start = restoring.restore(archives, used, options.sizes, options.default_versions, settings)
    if is_ignored and path and path.exists():
        start.lines.append(printable(f"warning: only a server without --reload restores {path}"))
    return start


def _prepare(start: restoring.Start, options: Options) -> None:
    """Say what was restored, and check the requirements. The front logs `start.lines` too."""
    install = options.install
    if unused := _unused(options.settings):
        start.lines.append(server_settings.no_effect_warning(unused, "the native server"))
    if options.log_format == "json":  # so that nothing but the log is printed
        prepare_environment(
            start.archives, options.settings, install=install, tell=start.lines.append
        )
        return
    for line in start.lines:
        print(line, file=sys.stderr)
    prepare_environment(start.archives, options.settings, install=install)


def _not_honoured(settings: Mapping[str, object]) -> list[str]:
    tuned = server_settings.tuned()
    names = []
    for key, value in settings.items():
        server_settings.check_name(key)
        harmless = [tuned[key].lower()] if key in tuned else ["", "false", "none"]
        if key == WORKFLOW_STORE and _holds_no_workflow(settings):
            continue
        if key not in _HONOURED and str(value).strip().lower() not in harmless:
            names.append(key)
    return names


def _unused(settings: Mapping[str, object]) -> list[str]:
    """Those that mean nothing without Java, or nothing at all."""
    tuning = [key for key in _not_honoured(settings) if key in _JAVA_TUNING]
    return tuning + server_settings.unknown_in(settings)


def _holds_no_workflow(settings: Mapping[str, object]) -> bool:
    """TorchServe's snapshot files name the model store as the workflow store, used or not."""
    store = str(settings[WORKFLOW_STORE])
    return store == str(settings.get("model_store")) and not any(Path(store).glob("*.war"))


class _Settings(dict[str, str]):
    def text(self, key: str) -> str:
        return self.get(key, "").strip()

    def flag(self, key: str, *, default: bool = False) -> bool:
        if (text := self.text(key).lower()) not in ("true", "false", ""):
            raise Error(f"setting {key}: expected true or false, got {quoted(text)}")
        return text == "true" if text else default

    def count(self, key: str, default: int, least: int = 1) -> int:
        text = self.text(key) or str(default)
        if not re.fullmatch("[0-9]{1,19}", text) or int(text) < least:
            raise Error(f"setting {key}: expected {least} or more, got {quoted(text)}")
        return int(text)

    def amount(self, key: str, default: float) -> float:
        if not (text := self.text(key)):
            return default
        if not re.fullmatch(r"[0-9]{1,19}(\.[0-9]+)?", text) or not float(text):
            raise Error(f"setting {key}: expected a number above 0, got {quoted(text)}")
        return float(text)

    def listener(self, key: str) -> Listener:
        is_grpc = key.startswith("grpc_")
        uses_tls = self.flag("enable_grpc_ssl") if is_grpc else self[key].startswith("https:")
        return Listener(*server_settings.bound_endpoint(self, key), uses_tls)


def _config(start: restoring.Start, settings: _Settings, options: Options, folder: Path) -> Config:
    request, response = (
        settings.count(f"max_{name}_size", _STOCK_LIMIT_BYTES) for name in ("request", "response")
    )
    if isinstance(key := options.inference_key(), Path):
        read_key(key)
    try:
        re.compile(settings.text("blacklist_env_vars"))
    except re.error as error:
        raise Error(f"setting blacklist_env_vars: expected a pattern: {error}") from None
    settings.flag("enable_envvars_config")  # it has been applied, if it was true
    age = "grpc_inference_max_connection_age"
    has_metrics = settings.flag("enable_metrics_api", default=True)
    workers = settings.count("default_workers_per_model", 0, least=0)
    gpus = settings.count("number_of_gpu", 0, least=0) if "number_of_gpu" in settings else None
    config = Config(
        start=start,
        sizes=dict(options.sizes),
        per_model=server_settings.per_model(settings),
        model_store=Path(settings["model_store"]) if "model_store" in settings else None,
        has_model_api=settings.flag("enable_model_api"),
        grpc=settings.listener(GRPC_PORT),
        http=settings.listener(HTTP_ADDRESS),
        grpc_management=settings.listener("grpc_management_port"),
        management=settings.listener("management_address"),
        metrics=settings.listener("metrics_address") if has_metrics else None,
        certificate=_certificate(settings),
        client_ca_file=settings.get(CLIENT_CA),
        cors={header: settings.text(key) for key, header in _CORS.items() if settings.text(key)},
        aliases=options.aliases,
        connection_age=settings.amount(f"{age}_ms", 60_000) / 1000,
        connection_grace=settings.amount(f"{age}_grace_ms", math.inf) / 1000,
        key_file=None if settings.flag(KEYS_OFF) else folder / KEY_FILE,
        key=key,
        key_lifetime=min(settings.amount("token_expiration_min", 60), 10**9) * 60,
        direct=options.direct and not why_switched_off(_DIRECT_SWITCH),
        no_sharing=why_switched_off() if options.shared_memory else "the server has turned it off",
        limits=Limits(request, response, max(response, USUAL_LIMIT_BYTES)),
        sessions=native.SessionLimits(
            settings.count("max_sessions", 10_000),
            settings.count("max_session_memory", 2**30),
            settings.amount("session_timeout", 600),
        ),
        queue_size=settings.count("job_queue_size", 100),
        workers=workers or gpus or cgroups.usable_cores(),
        initial_workers=workers,
        idle_timeout=options.idle_timeout or _IDLE_S,
        cores=None if "OMP_NUM_THREADS" in os.environ else cgroups.usable_cores(),
        gpus=gpus,
        response_timeout=settings.count("default_response_timeout", 120),
        startup_timeout=settings.count("default_startup_timeout", 120),
        envelope=settings.text("service_envelope"),
        default_handler=settings.text("default_service_handler"),
        limits_image_pixels=settings.flag("limit_max_image_pixels", default=True),
        metrics_config=settings.text("metrics_config"),
        hidden_variables=settings.text("blacklist_env_vars"),
    )
    _check_tls(config)
    return config


def _first_threads(config: Config) -> int:
    """A worker's share of the cores at the start, for libraries that read it only once."""
    plans = (
        native.plan(archive, config, model.chosen[archive.version])
        for model in config.start.models.values()
        for archive in model.archives
        if archive.version == model.default
    )
    workers = sum(plan.workers.most for plan in plans) or config.workers
    return max(1, cgroups.usable_cores() // workers)


def _certificate(settings: _Settings) -> tuple[str, str] | None:
    certificate = settings.text("certificate_file")
    key = settings.text("private_key_file")
    return (certificate, key) if certificate and key else None


def _check_tls(config: Config) -> None:
    listeners = config.grpc, config.http, config.management, config.metrics
    uses_tls = any(listener.uses_tls for listener in listeners if listener)
    if uses_tls and not config.certificate:
        raise Error("an https address needs certificate_file and private_key_file")
    if config.client_ca_file:
        if config.management == config.http:
            raise Error(f"{CLIENT_CA} needs a management_address of its own")
        is_open = not config.http.uses_tls and not is_loopback(f"[{config.http.host}]")
        if not config.grpc.uses_tls or is_open:
            raise Error(
                f"{CLIENT_CA} needs enable_grpc_ssl=true, and an {HTTP_ADDRESS} that is https or "
                "on loopback; otherwise callers could do without a certificate"
            )
