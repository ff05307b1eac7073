"""What SageMaker and Vertex AI expect of a container: a port, two routes, and a model's folder.

Both check their callers before the container, and send it no key. So only `serve --cloud` reads
their variables: by themselves, those must never open a port or turn keys off.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import socket
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tensorferry.engines import store
from tensorferry.engines.server import Options
from tensorferry.engines.settings import HTTP_ADDRESS, KEYS_OFF
from tensorferry.errors import Error, listed, printable, quoted
from tensorferry.files.mar import ArchiveFacts
from tensorferry.files.uses import uses_of
from tensorferry.protocol import keys

_EVERY_ADDRESS = "0.0.0.0"
_USUAL_PORT = 8080
_SAGEMAKER_FOLDER = "/opt/ml/model"
# The variables of SageMaker's own PyTorch image, and what each overrides in the archive.
_SAGEMAKER_CHOICES = {
    "SAGEMAKER_MODEL_SERVER_WORKERS": "workers",
    "SAGEMAKER_MODEL_SERVER_TIMEOUT": "response_timeout",
    "SAGEMAKER_TS_MIN_WORKERS": "workers",
    "SAGEMAKER_TS_MAX_WORKERS": "max_workers",
    "SAGEMAKER_TS_BATCH_SIZE": "batch_size",
    "SAGEMAKER_TS_MAX_BATCH_DELAY": "max_batch_delay",
    "SAGEMAKER_TS_RESPONSE_TIMEOUT": "response_timeout",
}


@dataclasses.dataclass(frozen=True)
class Contract:
    title: str
    port: int
    health_route: str
    predict_route: str
    model_place: str  # a folder, or a gs:// URI
    envelope: str | None = None
    choices: Mapping[str, int] = dataclasses.field(default_factory=dict)
    shares_network: bool = False  # with other containers, which may want our usual ports

    def settings(self) -> dict[str, object]:
        return {
            HTTP_ADDRESS: f"http://{_EVERY_ADDRESS}:{self.port}",
            KEYS_OFF: "true",
            "service_envelope": self.envelope,
            "enable_envvars_config": "true",  # as variables are how a platform's users set things
        }

    @contextlib.contextmanager
    def model_folder(self, host: str | None) -> Iterator[Path]:
        if not self.model_place:
            raise Error(
                f"{self.title} gives no model, as AIP_STORAGE_URI is empty; upload the model with "
                "an artifact URI, or name the archive in the container's arguments"
            )
        if not self.model_place.startswith("gs://"):
            yield Path(self.model_place)
            return
        with tempfile.TemporaryDirectory(prefix="tensorferry-model-") as folder:
            # Vertex AI restarts a container whose port is still closed after 40 seconds.
            with _held(host or _EVERY_ADDRESS, self.port):
                _download(self.model_place, Path(folder))
            yield Path(folder)

    def applied(self, options: Options, archives: Sequence[ArchiveFacts]) -> Options:
        """The command's own flags win."""
        if options.engine not in (None, "native"):
            raise Error("--cloud needs the native engine")
        aliases = {
            ("GET", self.health_route): "/v2/health/ready",
            ("POST", self.predict_route): f"/predictions/{self._model_among(archives)}",
        }
        return dataclasses.replace(
            options,
            engine="native",
            sizes=store.overridden(self.choices, options.sizes),
            aliases=aliases,
            state_beside=None,
            usual_ports=not self.shares_network,
        )

    def _model_among(self, archives: Sequence[ArchiveFacts]) -> str:
        """The one that is called from outside. The others are there for it to call."""
        names = list(dict.fromkeys(archive.name for archive in archives))
        used = {name for archive in archives for name in uses_of(archive.config)}
        outermost = [name for name in names if name not in used]
        if len(outermost) != 1:
            raise Error(
                f"expected one model and those that it uses, as {self.title} has one route for "
                f"calls, got {listed(names)}"
            )
        return outermost[0]


def contract_of(cloud: str) -> Contract:
    contract = _sagemaker() if cloud == "sagemaker" else _vertex()
    if os.environ.get(keys.VARIABLE):
        raise Error(
            f"{keys.VARIABLE} would guard nothing, as {contract.title} checks callers itself and "
            "sends no key; unset it"
        )
    return contract


def _sagemaker() -> Contract:
    if os.environ.get("SAGEMAKER_MULTI_MODEL", "").lower() == "true":
        raise Error("SageMaker's multi-model endpoints are not supported; use one for each model")
    given = [name for name in _SAGEMAKER_CHOICES if os.environ.get(name)]
    choices = {_SAGEMAKER_CHOICES[name]: _number(name) for name in given}
    if "max_workers" in choices:
        choices |= store.choices((choices.get("workers", 1), choices.pop("max_workers")), None)
    return Contract(
        "SageMaker",
        _port("SAGEMAKER_BIND_TO_PORT"),
        "/ping",
        "/invocations",
        _SAGEMAKER_FOLDER,
        choices=choices,
        shares_network="SAGEMAKER_BIND_TO_PORT" in os.environ,  # it is set in a pipeline
    )


def _vertex() -> Contract:
    return Contract(
        "Vertex AI",
        _port("AIP_HTTP_PORT"),
        _route("AIP_HEALTH_ROUTE"),
        _route("AIP_PREDICT_ROUTE"),
        os.environ.get("AIP_STORAGE_URI", ""),
        envelope="json",
    )


def _number(variable: str, most: int = 10**9) -> int:
    text = os.environ[variable]
    if not re.fullmatch("[0-9]{1,10}", text) or not 1 <= int(text) <= most:
        raise Error(f"expected {variable} to be a number from 1 to {most:,}, got {quoted(text)}")
    return int(text)


def _port(variable: str) -> int:
    return _number(variable, 65535) if os.environ.get(variable) else _USUAL_PORT


def _route(variable: str) -> str:
    if not (path := os.environ.get(variable, "")).startswith("/"):
        raise Error(f"expected {variable} to be a path, as Vertex AI sets it, got {quoted(path)}")
    return path


def _held(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), port), family=family)
    except OSError as error:
        raise Error(f"cannot listen on {host} port {port}: {error}") from None


def _download(uri: str, folder: Path) -> None:
    """Copy all that is under the URI, with the container's own credentials."""
    try:
        from google.cloud import storage
    except ImportError:
        raise Error(
            printable(f"reading {uri} needs google-cloud-storage, which the extra [vertex] brings")
        ) from None
    bucket, _, path = uri.removeprefix("gs://").partition("/")
    prefix = f"{path.rstrip('/')}/" if path else ""
    try:
        for blob in storage.Client(project=None).list_blobs(bucket, prefix=prefix):
            target = (folder / blob.name.removeprefix(prefix)).resolve()
            if not target.is_relative_to(folder.resolve()):
                raise ValueError(f"the name {quoted(blob.name)} leads out of its folder")
            if not blob.name.endswith("/"):  # which only marks a folder
                target.parent.mkdir(parents=True, exist_ok=True)
                blob.download_to_filename(str(target))
    except Exception as error:  # Google's libraries have no common base for theirs
        raise Error(printable(f"cannot download {uri}: {error}")) from None
    if not any(folder.iterdir()):
        raise Error(printable(f"expected {uri} to be a folder that holds the model's archive"))
