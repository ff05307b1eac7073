"""The settings of one server: the tuned config.properties, with its own ports and overrides."""

from __future__ import annotations

import contextlib
import errno
import itertools
import json
import os
import re
import socket
import ssl
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorferry.client.loopback import Endpoint, is_loopback
from tensorferry.errors import Error, Unavailable, printable, quoted, suggestion
from tensorferry.files.properties import read_properties

GRPC_PORT = "grpc_inference_port"
HTTP_ADDRESS = "inference_address"
MANAGEMENT_ADDRESS = "management_address"
WORKFLOW_STORE = "workflow_store"
_MODEL_API = "enable_model_api"
KEYS_OFF = "disable_token_authorization"
CLIENT_CA = "client_ca_file"  # our own setting, for the native server
SESSION_LIMITS = ("max_sessions", "max_session_memory", "session_timeout")  # likewise
_HERE = Path(__file__).parent
_claims: dict[int, socket.socket] = {}  # by port
_USES_VARIABLES = "enable_envvars_config"
_URL = re.compile(r"(https?)://(\[[^/\]]+\]|[^:/]+)(?::([0-9]+))?/?", re.IGNORECASE)
# TorchServe's ports for an address that has none: with http, and with https.
_IMPLIED_PORTS = {
    HTTP_ADDRESS: (80, 443),
    MANAGEMENT_ADDRESS: (8081, 8444),
    "metrics_address": (8082, 8445),
}
# The variables whose names are not TS_ and the setting's.
_ODD_VARIABLES = {
    "token_expiration_min": "TS_TOKEN_EXPIRATION_TIME_MIN",
    "ts_header_key_sequence_end": "TS_HEADER_KEY_SEQUENCE_END",
    "ts_header_key_sequence_id": "TS_HEADER_KEY_SEQUENCE_ID",
    "ts_header_key_sequence_start": "TS_HEADER_KEY_SEQUENCE_START",
    "ts_open_inference_protocol": "TS_OPEN_INFERENCE_PROTOCOL",
}
# TorchServe writes these into its snapshot files, and sets them anew at each start.
_NOTES_OF_A_RUN = ("python", "tsConfigFile", "version")
_PATHS = (
    "certificate_file",
    "private_key_file",
    "cpp_log_config",
    "keystore",
    "metrics_config",
    "model_store",
    "plugins_path",
    WORKFLOW_STORE,
    CLIENT_CA,
)
_LISTENERS = {  # each setting that has a port, and the separate setting for its host, if any
    GRPC_PORT: "grpc_inference_address",
    "grpc_management_port": "grpc_management_address",
    HTTP_ADDRESS: None,
    MANAGEMENT_ADDRESS: None,
    "metrics_address": None,
}
# The settings that TorchServe 0.12 reads. It silently ignores any other.
_NAMES = """
allowed_urls async_logging blacklist_env_vars certificate_file cors_allowed_headers
cors_allowed_methods cors_allowed_origin cpp_log_config cpu_launcher_args cpu_launcher_enable debug
decode_input_request default_response_timeout default_service_handler default_startup_timeout
default_workers_per_model disable_system_metrics disable_token_authorization enable_envvars_config
enable_grpc_ssl enable_metrics_api enable_model_api grpc_inference_address
grpc_inference_max_connection_age_grace_ms grpc_inference_max_connection_age_ms grpc_inference_port
grpc_management_address grpc_management_max_connection_age_grace_ms
grpc_management_max_connection_age_ms grpc_management_port inference_address
initial_distribution_port initial_worker_port install_py_dep_per_model io_ratio ipex_enable
ipex_gpu_enable job_queue_size keystore keystore_pass keystore_type limit_max_image_pixels
load_models management_address max_request_size max_response_size metric_time_interval
metrics_address metrics_config metrics_mode model_metrics_auto_detect model_server_home
model_snapshot model_store models netty_client_threads number_of_gpu number_of_netty_threads
plugins_path prefer_direct_buffer private_key_file service_envelope system_metrics_cmd
token_expiration_min ts_header_key_sequence_end ts_header_key_sequence_id
ts_header_key_sequence_start ts_open_inference_protocol unregister_model_timeout
use_env_allowed_urls use_native_io vmargs workflow_store
"""
KNOWN = [*_NAMES.split(), CLIENT_CA, *SESSION_LIMITS]


def tuned() -> dict[str, str]:
    return read_properties(_HERE / "config.properties")


def read_file(path: Path) -> dict[str, str]:
    """A user's config.properties, or one of the snapshot files that TorchServe saves."""

    def variable(name: str) -> str:
        if name not in os.environ:
            raise Error(printable(f"{path} uses the variable {name}, which is not set"))
        return os.environ[name]

    return {
        key: re.sub(r"[\t\n\r\f]", " ", text).strip()  # a setting is one line of plain text
        for key, text in read_properties(path, variable).items()
        if key not in _NOTES_OF_A_RUN
    }


def in_plain_form(given: Mapping[str, object]) -> dict[str, object]:
    """With the TS_* variables applied, JSON as text, and a port in each address."""
    settings = dict(given)
    if effective_value(given, _USES_VARIABLES).strip().lower() == "true":
        settings |= _from_variables(given)
        del settings[_USES_VARIABLES]  # or Java would apply them again, over what we choose
    if settings.get("metrics_format") == "prometheus":  # an old setting, with its only value
        del settings["metrics_format"]
    for key, value in list(settings.items()):
        if isinstance(value, Mapping):
            settings[key] = json.dumps(value)
        elif key in _LISTENERS and value is not None:
            settings |= _listener(key, str(value).strip())
        elif isinstance(value, str) and key not in _PATHS:  # so that all agree on "true "
            settings[key] = value.strip(" ")
    return settings


def resolve(
    overrides: Mapping[str, object], *, usual_ports: bool, host: str | None = None
) -> dict[str, str]:
    """The tuned settings with the overrides applied. None restores TorchServe's own default.

    A port in the overrides has to be free. Each other listener gets its usual port if `usual_ports`
    is set and that port is free, and otherwise any free port. The two for inference are on `host`.
    """
    settings = tuned()
    for key, value in overrides.items():
        check_name(key)
        if not str(value).isprintable():
            raise Error(f"setting {quoted(key)}: expected a plain name and one line of text")
        if value is None:
            settings.pop(key, None)
        elif key in _PATHS and value != "":  # the server runs in a folder of its own
            settings[key] = ",".join(str(Path(p).absolute()) for p in str(value).split(","))
        else:
            settings[key] = str(value).lower() if isinstance(value, bool) else str(value)

    if host is not None:
        _open_inference(settings, host)
    is_shared = {HTTP_ADDRESS, MANAGEMENT_ADDRESS} <= {*overrides} and shares_port(settings)
    listeners = [key for key in _LISTENERS if key != MANAGEMENT_ADDRESS or not is_shared]
    _check_ports_differ({key: endpoint(settings, key) for key in listeners if key in overrides})
    with contextlib.ExitStack() as held:  # until all are chosen, so that none is chosen twice
        for key in sorted(listeners, key=lambda key: key not in overrides):
            listener = _take_port(settings, key, asked=key in overrides, usual=usual_ports)
            chosen = held.enter_context(listener).getsockname()[1]
            settings[key] = re.sub(r"\d+$", str(chosen), settings[key])
    per_model(settings)  # validate it now, as TorchServe would exit with a stack trace
    if _MODEL_API not in overrides:
        settings[_MODEL_API] = str(_why_model_api_is_unsafe(settings) is None).lower()
    return settings


def check_name(key: str) -> None:
    if not re.fullmatch(r"\w+", key, re.ASCII):
        raise Error(f"setting {quoted(key)}: expected a plain name and one line of text")
    if key not in KNOWN and (hint := suggestion(key, KNOWN)):
        raise Error(f"there is no setting {quoted(key)}{hint}")


def unknown_in(settings: Mapping[str, object]) -> list[str]:
    """Real files have such lines, as TorchServe passes over them in silence."""
    return [key for key, value in settings.items() if key not in KNOWN and value is not None]


def no_effect_warning(names: Sequence[str], where: str) -> str:
    which = f"settings {', '.join(names)} have" if names[1:] else f"setting {names[0]} has"
    return printable(f"warning: the {which} no effect on {where}")


def effective_value(settings: Mapping[str, object], key: str) -> str:
    """As text, which is empty for a setting that is not given."""
    return "" if settings.get(key) is None else str(settings[key])


def shares_port(settings: Mapping[str, str]) -> bool:
    """Whether calls and management come to one HTTP address, as under KServe and SageMaker."""
    is_chosen = endpoint(settings, HTTP_ADDRESS)[1] != 0
    return is_chosen and settings[HTTP_ADDRESS] == settings[MANAGEMENT_ADDRESS]


def check_model_api(settings: Mapping[str, str]) -> None:
    if settings.get(_MODEL_API, "").lower() != "true":
        why = _why_model_api_is_unsafe(settings) or f"{_MODEL_API} is false"
        raise Error(
            f"models cannot be added to or removed from this server, as {why}. An archive can run "
            "any code, so by default that needs keys on and both management ports on loopback. "
            f"To allow it anyway, start the server with {_MODEL_API}=true"
        )


def of_version(settings: Mapping[str, str], name: str, version: str) -> dict[str, Any]:
    """That version's entry in TorchServe's `models` setting."""
    return per_model(settings).get(name, {}).get(version, {})


def marks_default(settings: Mapping[str, str], name: str, version: str) -> bool:
    return str(of_version(settings, name, version).get("defaultVersion")).lower() == "true"


def grpc_address(settings: Mapping[str, str], key: str = GRPC_PORT) -> str:
    """The address at which a client on this host reaches that gRPC port."""
    bound, port = endpoint(settings, key)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound, bound)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def bound_endpoint(settings: Mapping[str, str], key: str) -> Endpoint:
    """What the server binds. Of a name's addresses, Java takes the first one of IPv4."""
    host, port = endpoint(settings, key)
    return Endpoint(host if ":" in host else socket.gethostbyname(host), port)


def endpoints(settings: Mapping[str, str]) -> list[tuple[str, int]]:
    return [endpoint(settings, key) for key in _LISTENERS]


def reserve_port(host: str) -> socket.socket:
    """A listener on a free port, which the kernel gives to no other process for a minute.

    The JVM takes seconds to bind the port. A closed connection keeps it in TIME_WAIT until then.
    """
    listener = _listen(host, 0)
    with contextlib.suppress(OSError), socket.create_connection(listener.getsockname()[:2], 1):
        listener.accept()[0].close()
    return listener


def endpoint(settings: Mapping[str, str], key: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:https?://(\[[^/]+\]|[^:/]+):)?(\d+)", settings.get(key, ""))
    if match is None:
        raise Error(f"expected {key} to end in a port number, got {quoted(settings.get(key))}")
    host = match[1] or settings.get(_LISTENERS[key] or "", "127.0.0.1")
    return host.strip("[]"), int(match[2])


def tls_arguments(settings: Mapping[str, str]) -> dict[str, Any]:
    """Arguments with which a local client trusts the certificate, whatever name is in it."""
    if settings.get("enable_grpc_ssl", "").lower() != "true":
        return {}
    for key in ("certificate_file", "private_key_file"):
        if not Path(settings.get(key, "")).is_file():
            raise Error(
                f"enable_grpc_ssl needs {key} to name a file, got {quoted(settings.get(key))}"
            )
    path = settings["certificate_file"]
    try:
        # The standard library has no public reader of certificates.
        facts = vars(ssl)["_ssl"]._test_decode_cert(path)
    except ssl.SSLError:
        raise Error(f"expected certificate_file to hold a PEM certificate: {path}") from None
    names = [
        name for kind, name in facts.get("subjectAltName", ()) if kind in ("DNS", "IP Address")
    ]
    names += [name for part in facts["subject"] for kind, name in part if kind == "commonName"]
    name = next(iter(names), "localhost").replace("*", "any")
    return {"credentials": path, "options": {"grpc.ssl_target_name_override": name}}


def write(settings: Mapping[str, str], folder: Path) -> None:
    lines = []
    for key, value in settings.items():
        # Java reads the file as Latin-1 with \uXXXX escapes.
        escaped = re.sub(r"[^ -~]|\\", _java_escape, value)
        lines.append(f"{key}={escaped}\n")
    (folder / "config.properties").write_text("".join(lines))
    (folder / "log4j2.xml").write_bytes((_HERE / "log4j2.xml").read_bytes())


def _from_variables(settings: Mapping[str, object]) -> dict[str, str]:
    names = [*((key, f"TS_{key.upper()}") for key in KNOWN), *_ODD_VARIABLES.items()]
    values = {key: os.environ[name] for key, name in names if name in os.environ}
    if effective_value(settings, "use_env_allowed_urls").lower() != "true":
        values.pop("allowed_urls", None)
    return values


def _listener(key: str, text: str) -> dict[str, str]:
    url = _URL.fullmatch(text)
    if host_key := _LISTENERS[key]:
        return {host_key: url[2].strip("[]"), key: url[3]} if url and url[3] else {key: text}
    if url is None:
        raise Error(
            f"expected {key} to be a URL such as http://127.0.0.1:8080, got {quoted(text)}"
            + ("; a Unix socket cannot be used" if text.startswith("unix:") else "")
        )
    scheme = url[1].lower()
    return {key: f"{scheme}://{url[2]}:{url[3] or _IMPLIED_PORTS[key][scheme == 'https']}"}


def _open_inference(settings: dict[str, str], host: str) -> None:
    """With TLS on the gRPC port, HTTP gets it too, or it would carry the key in the clear."""
    settings["grpc_inference_address"] = host = host.strip("[]")
    scheme = settings[HTTP_ADDRESS].partition(":")[0]
    if settings.get("enable_grpc_ssl", "").lower() == "true":
        scheme = "https"
    _, port = endpoint(settings, HTTP_ADDRESS)
    settings[HTTP_ADDRESS] = f"{scheme}://{Endpoint(host, port)}"


def _check_ports_differ(asked: Mapping[str, tuple[str, int]]) -> None:
    for (first, one), (second, other) in itertools.combinations(asked.items(), 2):
        overlap = one[0] == other[0] or {one[0], other[0]} & {"0.0.0.0", "::"}
        if overlap and one[1] == other[1] != 0:
            raise Error(f"{first} and {second} both have port {one[1]}; each needs its own")


def _take_port(settings: Mapping[str, str], key: str, *, asked: bool, usual: bool) -> socket.socket:
    host, port = endpoint(settings, key)
    try:
        if usual and not asked:
            with contextlib.suppress(OSError):
                _claim(port)
                return _listen(host, port)
        return _listen(host, port) if asked else reserve_port(host)
    except (OSError, OverflowError) as error:
        raise Unavailable(
            f"cannot listen on {host} port {port} ({key}): {_reason(error)}"
        ) from None


def _claim(port: int) -> None:
    """A server binds its ports seconds after they are chosen, and another could choose them too."""
    if port not in _claims and sys.platform == "linux":
        with socket.socket(socket.AF_UNIX) as claim:
            claim.bind(f"\0tensorferry-port-{port}")
            _claims[port] = claim.dup()


def release_usual_ports() -> None:
    """Call this once the server listens, so that its successor can have them when it stops."""
    while _claims:
        _claims.popitem()[1].close()


def _why_model_api_is_unsafe(settings: Mapping[str, str]) -> str | None:
    if effective_value(settings, KEYS_OFF).lower() == "true":
        return "its keys are off"
    for key in (MANAGEMENT_ADDRESS, "grpc_management_address"):
        if not is_loopback(effective_value(settings, key).rpartition("//")[2] or "127.0.0.1"):
            return f"its {key} is not on loopback"
    return None


def per_model(settings: Mapping[str, str]) -> dict[str, dict[str, dict[str, Any]]]:
    try:
        models = json.loads(settings.get("models", "{}"))
        return {name: {v: {**each[v]} for v in each} for name, each in models.items()}
    except (ValueError, TypeError, AttributeError):
        example = '{"pose": {"1.0": {"defaultVersion": true}}}'
        raise Error(f"expected the setting models to be JSON such as {example}") from None


def _java_escape(match: re.Match[str]) -> str:
    return "".join(f"\\u{unit}" for unit in match[0].encode("utf-16-be").hex(" ", 2).split())


def _reason(error: OSError | OverflowError) -> str:
    if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
        return "it is busy; stop what is using it, or choose another port"
    return str(error)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family)
