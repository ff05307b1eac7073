"""tensorferry deploy, rollback, scale, remove and status"""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tensorferry.cli.options import (
    FILE,
    PLACE,
    WORKERS,
    batch_size_option,
    install_option,
    version_option,
)
from tensorferry.errors import printable

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from tensorferry.engines.manage.control import Control
    from tensorferry.engines.manage.remote import Remote

_SERVER = [
    click.option(
        "--address",
        help="Any address of a `tensorferry serve` on this host, or with --key-file the management "
        "address of one on any host.  [default without --key-file: localhost:7070]",
    ),
    click.option(
        "--key-file", type=FILE, help="The server's key_file.json, or its management key alone."
    ),
    click.option("--ca-file", type=FILE, help="Use TLS, and trust these PEM certificates."),
    click.option("--certificate", type=FILE, help="A PEM file with your certificate and its key."),
    click.option(
        "--server-name", help="The name in the certificate, if it differs from the host's."
    ),
]
_drain = click.option(
    "--timeout",
    type=click.FloatRange(0),
    default=60,
    show_default=True,
    help="Seconds for calls in progress to finish, after which they fail.",
)


def _server_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_SERVER):
        command = option(command)
    return command


@click.command()
@click.argument("archive", metavar="[NAME=]ARCHIVE", type=PLACE)
@click.option("--workers", type=WORKERS, help="Override the archive's workers, such as 2 or 0-4.")
@batch_size_option
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    help="Seconds to wait for loading.  [default: the archive's startupTimeout]",
)
@install_option
@_server_options
def deploy(
    archive: Path,
    workers: int | tuple[int, int] | None,
    batch_size: int | None,
    timeout: float | None,
    install_requirements: bool,
    **server: Any,
) -> None:
    """Add a model or a version to a running server, and switch to it once it is warm.

    The archive is uploaded, so the server's temporary folder needs room for it and its unpacked
    files. Calls and streams in progress finish on the old version, which stays loaded. Later
    versions keep --workers and --batch-size until you give others.

    A changed archive needs a new version number. Deploying the same archive again makes it the
    default, and with a new --batch-size replaces its workers.
    """
    from tensorferry.engines.archives import Place
    from tensorferry.engines.store import choices

    place = Place.of(archive)
    facts = place.read(place.path)
    with _managing(server) as control:
        control.deploy(facts, choices(workers, batch_size), timeout, install=install_requirements)
        others = [version for version in control.versions(facts.name) if version != facts.version]
    _say(f"{facts.name} {facts.version} now gets every new call.")
    if others:
        _say(f"Still loaded, until you remove them: {', '.join(others)}")


@click.command()
@click.argument("name")
@click.option("--version", help="Switch to this loaded version instead.")
@_server_options
def rollback(name: str, version: str | None, **server: Any) -> None:
    """Return the model NAME to the version that was its default before.

    Run it again to go further back. If the default has never changed, it goes to the next lower
    version. After the switch, that version gets as many workers as you last asked for.
    """
    with _managing(server) as control:
        _say(f"{name} {control.rollback(name, version)} now gets every new call.")


@click.command()
@click.argument("name")
@click.argument("workers", type=WORKERS, metavar="WORKERS")
@version_option
@_drain
@_server_options
def scale(
    name: str, workers: int | tuple[int, int], version: str | None, timeout: float, **server: Any
) -> None:
    """Give the model NAME this number of WORKERS, or a range such as 0-4.

    It returns when new workers are warm. If one fails to load, the old number stays. A departing
    worker finishes its call first. Versions that you deploy later get the default version's number.
    """
    with _managing(server) as control:
        version = control.scale(name, workers, version, timeout)
    count = workers if isinstance(workers, int) else f"{workers[0]} to {workers[1]}"
    _say(f"{name} {version} has {count} worker{'s' * (count != 1)}.")


@click.command()
@click.argument("name")
@click.option("--version", help="Remove only this version.")
@_drain
@_server_options
def remove(name: str, version: str | None, timeout: float, **server: Any) -> None:
    """Unload the model NAME, once its calls have finished. Your .mar file is kept.

    New calls get ModelNotFound. The default version can be removed only if it is the last.
    """
    with _managing(server) as control:
        control.remove(name, version, timeout)
    _say(f"Removed {name}{f' {version}' if version else ''}.")


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with more detail.")
@_server_options
def status(as_json: bool, **server: Any) -> None:
    """Show each model's versions, workers and load over the last minute.

    \b
    WORKERS         Those that are ready, out of those wanted, and any range.
    BATCH SIZE      "runs alone" means the model was not found safe to batch.
    MEAN BATCH      The mean size of the batches, for a TensorHandler.
    P50 MS, P99 MS  Latency, estimated from the histograms' buckets. It
                    includes the wait for a worker, but not the network.
    QUEUED          The calls that are waiting for a worker now.
    CPU, MEMORY     The sum over the workers. 100% is one core. CPU is shown
                    only on the server's host.
    """
    from tensorferry.engines.manage.status import status as read_status

    models = read_status(_place(**server))
    if as_json:
        click.echo(json.dumps(models, indent=2))
        return
    rows = [
        _row(name, version + " (default)" * (version == model["default"]), facts)
        for name, model in models.items()
        for version, facts in model["versions"].items()
    ]
    if not rows:
        _say("The server has no models; tensorferry deploy adds one.")
        return
    widths = {title: max(len(title), *(len(row[title]) for row in rows)) for title in rows[0]}
    for row in [{title: title for title in widths}, *rows]:
        _say("  ".join(row[title].ljust(width) for title, width in widths.items()).rstrip())
    for name, model in models.items():
        for version, facts in model["versions"].items():
            if facts["error"]:
                _say(f"{name} {version}: {facts['error']}")


def _row(name: str, version: str, facts: dict[str, Any]) -> dict[str, str]:
    def figure(key: str) -> str:
        value = (facts["recent"] or {}).get(key)
        return "-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    has_range = facts["min_workers"] < facts["max_workers"]
    bounds = f" ({facts['min_workers']}-{facts['max_workers']})"
    runs_alone = facts["batch_size"] > 1 and facts["shares_passes"] is False
    return {
        "MODEL": name,
        "VERSION": version,
        "WORKERS": f"{facts['workers']}/{facts['workers_wanted']}{bounds * has_range}",
        "DEVICE": ",".join(facts["devices"]) or "-",
        "BATCH SIZE": f"{facts['batch_size']}{' (runs alone)' * runs_alone}",
        "MEAN BATCH": figure("mean_batch_size"),
        "CALLS/S": figure("calls_per_second"),
        "ERRORS": figure("errors"),
        "P50 MS": figure("p50_ms"),
        "P99 MS": figure("p99_ms"),
        "QUEUED": str(facts["queued"]),
        "CPU": "-" if facts["cpu_percent"] is None else f"{facts['cpu_percent']}%",
        "MEMORY": f"{facts['memory_bytes'] / 2**20:,.0f} MiB",
    }


def _managing(server: dict[str, Any]) -> AbstractContextManager[Control]:
    from tensorferry.engines.manage.control import managing

    return managing(_place(**server), lambda text: click.echo(text, err=True))


def _place(address: str | None, key_file: Path | None, **tls: Any) -> Path | Remote:
    from tensorferry.engines.manage.finding import find_server
    from tensorferry.engines.manage.remote import Remote

    if key_file:
        if address is None:  # or the key would go to whoever holds the usual port
            raise click.UsageError("--key-file needs --address, with the management address")
        return Remote(address, key_file, **tls)
    if any(tls.values()):
        raise click.UsageError("the options for TLS need --key-file, with the management key")
    return find_server("localhost:7070" if address is None else address)


def _say(text: str) -> None:
    click.echo(printable(text))
