"""What `serve` returns, whichever engine runs it."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import os
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Union

from tensorferry.client.blocking import Client
from tensorferry.client.loopback import KEY_FILE, Endpoint, bound_by, key_links, record_address
from tensorferry.engines import settings as server_settings
from tensorferry.engines import store
from tensorferry.engines.archives import Place
from tensorferry.engines.manage.control import DRAIN_S, managing
from tensorferry.engines.manage.status import status
from tensorferry.engines.tree import ProcessTree
from tensorferry.errors import Error, ModelNotFound, Timeout, Unauthorized, add_note
from tensorferry.files.mar import ArchiveFacts
from tensorferry.protocol import keys

PathLike = Union[str, os.PathLike[str]]

PROBE_S = 30  # the timeout of each warmup call

_POLL_S = 0.05
_GRPC_WAIT_S = 2


@dataclasses.dataclass(frozen=True)
class Options:
    """How a server is to run. Most are arguments of `serve`."""

    settings: Mapping[str, object] = dataclasses.field(default_factory=dict)
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)  # from `store.choices`
    default_versions: Mapping[str, str] = dataclasses.field(default_factory=dict)
    engine: str | None = None
    host: str | None = None
    key: PathLike | None = dataclasses.field(default=None, repr=False)
    shared_memory: bool = True
    direct: bool = True
    install: bool = False
    ray_address: str | None = None
    idle_timeout: float | None = None
    state_file: PathLike | None = None
    # The command's archives and folders, beside which the native server keeps its state if there
    # is no `state_file`. If empty, that is in the setting model_store. If None, it keeps none.
    state_beside: Sequence[Path] | None = None
    reloads: bool = False  # so it follows the archives, and not the state beside them
    log_format: str = "text"
    usual_ports: bool = False
    # For a method and a path that a cloud's platform calls, the path of ours that answers.
    aliases: Mapping[tuple[str, str], str] = dataclasses.field(default_factory=dict)
    on_line: Callable[[str], object] | None = None  # gets each line of the log

    def resolved_settings(self) -> dict[str, str]:
        return server_settings.resolve(self.settings, usual_ports=self.usual_ports, host=self.host)

    def inference_key(self) -> str | Path | None:
        """The operator's key, or the path of its file."""
        if (
            server_settings.effective_value(self.settings, server_settings.KEYS_OFF).lower()
            == "true"
        ):
            if self.key is not None:
                raise Error(f"a key is of no use with {server_settings.KEYS_OFF}; give only one")
            return None
        if isinstance(self.key, os.PathLike):
            return Path(self.key).expanduser().absolute()
        key = os.environ.get(keys.VARIABLE) or None if self.key is None else self.key
        where = keys.VARIABLE if self.key is None else "key"
        if isinstance(key, str) and _is_file_name(key):
            raise Error(
                f"{where} is a file's name, which would be easy to guess as a key. To use the key "
                "in that file, give key=Path(...) or --key-file"
            )
        try:
            return None if key is None else keys.checked_key(key)
        except Unauthorized:
            raise Error(f"expected {where} to be printable ASCII without spaces") from None


class Server(abc.ABC):
    """A running server. It stops on `stop`, at the end of `with`, or when this process exits."""

    engine: str  # "native", "torchserve" or "ray"
    _title: str  # the engine's name in a sentence
    # The arguments with which a client trusts the server's certificate.
    _tls: Mapping[str, Any] = {}

    def __init__(
        self,
        archives: Sequence[ArchiveFacts],
        defaults: Mapping[str, str],
        settings: Mapping[str, str],
        process: ProcessTree,
    ) -> None:
        self._archives = archives  # as they were at the start
        self._defaults = defaults
        self._settings = settings
        self._process = process
        self._folder = process.folder
        self.address = server_settings.grpc_address(settings)
        self.http_address = settings[server_settings.HTTP_ADDRESS]
        self.key_file = self._folder / KEY_FILE
        self._links: list[Path] = []
        self._finalizer = weakref.finalize(self, _stop, process, self._links, os.getpid())

    @property
    def management_address(self) -> str:
        return self._settings["management_address"]

    @property
    def metrics_address(self) -> str:
        return self._settings["metrics_address"]

    def client(self, **options: Any) -> Client:
        """A `Client` for this server, with its key."""
        if "token" not in options:
            options.setdefault("key_file", self.key_file)
        if self._tls and "credentials" not in options:
            channel = self._tls["options"] | dict(options.get("options", ()))
            options |= {**self._tls, "options": channel}
        client = Client(self.address, **options)
        vars(client)["_server"] = self  # or serve(...).client() would let the server be collected
        return client

    def deploy(
        self,
        archive: PathLike,
        *,
        workers: int | tuple[int, int] | None = None,
        batch_size: int | None = None,
        timeout: float | None = None,
        install_requirements: bool = False,
    ) -> None:
        """Add a model or a version, and return once every new call gets it.

        It becomes the default only after all of its workers have loaded and warmed up. If one
        fails, or `timeout` seconds pass, this raises and the old version goes on serving. Either
        way, the old version stays loaded until `remove`.
        """
        place = Place.of(archive)
        facts = place.read(place.path)
        sizes = store.choices(workers, batch_size)
        with managing(self._folder) as control:
            control.deploy(facts, sizes, timeout, install=install_requirements)

    def rollback(self, name: str, version: str | None = None) -> str:
        """Make the previous default version, or `version`, the default. Returns that version."""
        with managing(self._folder) as control:
            return control.rollback(name, _text(version))

    def scale(
        self,
        name: str,
        workers: int | tuple[int, int],
        version: str | None = None,
        *,
        timeout: float = DRAIN_S,
    ) -> None:
        """Set a model's number of workers, or a range such as (0, 4), and return once it has them.

        When scaling down, calls in flight get `timeout` seconds to finish.
        """
        with managing(self._folder) as control:
            control.scale(name, workers, _text(version), timeout)

    def remove(self, name: str, version: str | None = None, *, timeout: float = DRAIN_S) -> None:
        """Unload one version, or all of them. Calls in flight get `timeout` seconds to finish."""
        with managing(self._folder) as control:
            control.remove(name, _text(version), timeout)

    def status(self) -> dict[str, Any]:
        """For each model, its `default` version and the workers and load of all its `versions`."""
        return status(self._folder)

    def log(self) -> str:
        """The most recent part of the server's log."""
        return "\n".join(self._process.lines.copy())

    def stop(self) -> None:
        """Give calls in flight some seconds to finish, and then end all the server's processes."""
        self._finalizer()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @abc.abstractmethod
    def _has_loaded(self) -> bool:
        """Whether every worker has loaded, and the ports are open. Raises if one has failed."""

    def _warm_up(self) -> None:  # noqa: B027
        """Make some calls, so that the user's first call does not pay for the engine's setup."""

    def _banner_lines(self) -> list[str]:
        """The lines that this engine adds to the banner of `tensorferry serve`."""
        grpc_management = server_settings.grpc_address(self._settings, "grpc_management_port")
        lines = [f"Management: HTTP on {self.management_address}, gRPC on {grpc_management}"]
        if self._settings.get("enable_metrics_api", "").lower() != "false":
            lines.append(f"Metrics: {self.metrics_address}/metrics")
        return lines

    def _publish_key(self) -> None:
        """Link the key where this user's clients look for it, so that they need no key_file=."""
        bound = server_settings.bound_endpoint(self._settings, server_settings.GRPC_PORT)
        with contextlib.suppress(OSError):
            record_address(self._folder, bound)
            key_links().mkdir(mode=0o700, parents=True, exist_ok=True)
            link = _link_for(bound)
            link.unlink(missing_ok=True)
            link.symlink_to(self.key_file)
            self._links.append(link)

    def _start_failure(self, cause: str | None) -> Error:
        """With no `cause`, the server has exited, and only its log can say why."""
        lines = list(self._process.lines.copy())
        error = Error(cause or "\n".join([f"{self._title} exited:", *lines[-15:]]))
        add_note(error, "\n".join(["The end of the server's log:", *lines[-80:]]))
        return error

    def _await_models(self, timeout: float | None) -> None:
        deadline = time.monotonic() + (timeout or float("inf"))
        try:
            while not self._has_loaded():
                if time.monotonic() > deadline:
                    raise Timeout(f"the models were not ready within {timeout:g} s")
                time.sleep(_POLL_S)
            self._warm_up()
        except BaseException:
            self._abort()
            raise

    def _abort(self) -> None:
        """Stop without waiting for calls in flight."""
        self._process.stop(drain=False)
        self.stop()

    def _answers_grpc(self) -> bool:
        """The gRPC port opens last. The probe names no model, so it reaches no handler."""
        with self.client(direct=False) as client, contextlib.suppress(Timeout):
            with contextlib.suppress(ModelNotFound):
                client.wait_ready("", _GRPC_WAIT_S)
            return True
        return False


def _is_file_name(text: str) -> bool:
    """A key in base64 may start with a slash, but then it names no folder that exists."""
    folder = os.path.dirname(text)  # noqa: PTH120  # Path raises for a long key
    is_in_folder = folder.strip("/") != "" and os.path.isdir(folder)  # noqa: PTH112
    return text.startswith(("~/", "./", "../")) or is_in_folder or os.path.isfile(text)  # noqa: PTH113


def _text(version: object) -> str | None:
    return None if version is None else str(version)


def _link_for(bound: Endpoint) -> Path:
    link = key_links() / f"{bound.port}.json"
    other = bound_by(link.resolve())
    if other is None or other.takes_calls_to(bound) or bound.takes_calls_to(other):
        return link  # two servers cannot share an address, so that one has gone
    return link.with_stem(f"{bound.port}@{bound.ip}")  # another server has that port too


def _stop(process: ProcessTree, links: list[Path], owner: int) -> None:
    if os.getpid() == owner:  # a forked child inherits finalizers
        for link in links:
            link.unlink(missing_ok=True)
        process.stop()
