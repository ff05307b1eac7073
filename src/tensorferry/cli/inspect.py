"""tensorferry inspect"""

import fnmatch
import json
from pathlib import Path
from typing import Any

import click

from tensorferry.errors import printable
from tensorferry.formats.mar import EXAMPLE_FILES, ArchiveFacts, read_archive


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="For scripts.")
def inspect(file: Path, as_json: bool) -> None:
    """Show what a model archive takes and gives, without running any of it."""
    archive = read_archive(file)
    click.echo(json.dumps(_facts(archive), default=str) if as_json else describe_archive(archive))


def describe_archive(archive: ArchiveFacts) -> str:
    from tensorferry.wire.signature import Signature

    facts = _facts(archive)
    lines = [
        f"{archive.path}: model {archive.name} {archive.version}, {facts['bytes']:,} bytes",
        f"handler {archive.handler}, batch size {facts['batch_size']}",
        f"packed examples: {', '.join(facts['examples']) or 'none'}",
    ]
    if archive.signature is None:
        lines.append("no signature is recorded; once it is served, ask with client.signature")
    else:
        lines += str(Signature.from_plain(archive.signature)).splitlines()
    return "\n".join(map(printable, lines))


def _facts(archive: ArchiveFacts) -> dict[str, Any]:
    examples = sorted(fnmatch.filter(archive.files, EXAMPLE_FILES))
    return {
        "format": "model archive",
        "name": archive.name,
        "version": archive.version,
        "handler": archive.handler,
        "bytes": sum(archive.files.values()),
        "batch_size": archive.config.get("batchSize", 1),
        "examples": [name.removesuffix(".safetensors") for name in examples],
        "signature": archive.signature,
        "config": archive.config,
    }
