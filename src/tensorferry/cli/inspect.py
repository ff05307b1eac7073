"""tensorferry inspect"""

import itertools
import json
import math
from pathlib import Path
from typing import Any

import click

from tensorferry.errors import DecodeError, printable, quoted
from tensorferry.files.mar import ArchiveFacts, is_archive, read_archive
from tensorferry.files.members import is_tar_gz

_MAX_NAME_CHARS = 120
_MAX_FACT_CHARS = 300


@click.command()
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
def inspect(file: Path, as_json: bool) -> None:
    """Say what a file holds, without running any of it.

    FILE is a tensorferry message or other safetensors, .npy, .npz, torch.save tensors, a
    TensorProto, a TF Serving warmup file, a Triton request or response, list text, CSV, or a
    model archive: a .mar, a .tar.gz or a folder. The format is detected from the contents.

    With --json, a file has format, bytes, gzip and records. A record has values, notes and what
    else the file stores. A value has name, dtype, shape and first, and if it holds numbers also
    min, max, nans and infinities. A float that is not finite is "nan", "inf" or "-inf". An archive
    has format, name, version, handler, bytes, batch_size, examples, signature, config, needs and
    requirements.
    """
    if file.is_dir() or is_archive(file) or is_tar_gz(file):
        archive = read_archive(file)
        click.echo(_to_json(_facts(archive)) if as_json else describe_archive(archive))
        return
    from tensorferry.files.readers import read_file
    from tensorferry.files.summary import summarize

    summary = summarize(read_file(file))
    click.echo(_to_json(summary) if as_json else _describe(file, summary))


def describe_archive(archive: ArchiveFacts) -> str:
    from tensorferry.wire.signature import signature_from_plain

    facts = _facts(archive)
    lines = [
        f"{archive.path}: model {archive.name} {archive.version}, {facts['bytes']:,} bytes",
        f"handler {archive.handler}, batch size {_to_json(facts['batch_size'])}",
        f"packed examples: {', '.join(facts['examples']) or 'none'}",
    ]
    if archive.needs:
        lines.append(f"needs {archive.needs}")
        if problem := archive.needs.python_problem():
            lines.append(f"warning: {problem}")
    if facts["requirements"]:
        lines.append(f"requirements: {', '.join(facts['requirements'])}")
    if archive.signature is None:
        lines.append("no signature is recorded; once it is served, ask with client.signature")
    else:
        try:
            lines += str(signature_from_plain(archive.signature)).splitlines()
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise DecodeError(
                f"{archive.path} has a damaged signature ({quoted(str(error))}); pack it again"
            ) from None
    return "\n".join(map(printable, lines))


def _facts(archive: ArchiveFacts) -> dict[str, Any]:
    return {
        "format": "model archive",
        "name": archive.name,
        "version": archive.version,
        "handler": archive.handler,
        "bytes": sum(archive.files.values()),
        "batch_size": archive.config.get("batchSize", 1),
        "examples": [name.removesuffix(".safetensors") for name in archive.examples],
        "signature": archive.signature,
        "config": archive.config,
        "needs": archive.needs and archive.needs._asdict(),
        "requirements": _requirements(archive),
    }


def _requirements(archive: ArchiveFacts) -> list[str]:
    from tensorferry.files.requirements import requirements_in

    try:
        packages, unread = requirements_in(archive.requirements)
    except DecodeError as error:
        return [f"(unreadable: {error})"]
    return [*map(str, packages), *unread]


def _describe(file: Path, summary: dict[str, Any]) -> str:
    records = summary["records"]
    gzip = ", gzipped" if summary["gzip"] else ""
    lines = [f"{file}: {summary['format']}{gzip}, {summary['bytes']:,} bytes"]
    last = 0
    for record, same in itertools.groupby(records):
        first = last + 1
        last += len(list(same))
        facts = ", ".join(
            f"{key.replace('_', ' ')} "
            f"{_truncated(_to_json(fact, ascii_only=False), _MAX_FACT_CHARS)}"
            for key, fact in record.items()
            if key not in ("values", "notes")
        )
        if len(records) > 1:
            numbers = f"record {first}" if first == last else f"records {first} to {last}"
            facts = f"{numbers}: {facts}"
        lines += [facts] if facts else []
        lines += table(record["values"])
        lines += [f"note: {note}" for note in record["notes"]]
    return "\n".join(map(printable, lines))


def table(values: list[dict[str, Any]]) -> list[str]:
    rows = [
        (
            printable(_truncated(value["name"], _MAX_NAME_CHARS)),
            f"{value['dtype']} {value['shape']}",
            _range(value),
            _first(value),
        )
        for value in values
    ]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = []
    for row, value in zip(rows, values):
        cells = [cell.ljust(width) for cell, width in zip(row, widths) if width]
        lines.append(f"  {'  '.join(cells)}".rstrip())
        lines += [f"    {value['note']}"] if "note" in value else []
    return lines


def _range(value: dict[str, Any]) -> str:
    words = []
    if value.get("min") is not None and value["shape"]:
        words.append(f"{_number(value['min'])} to {_number(value['max'])}")
    for key, word in (("nans", "NaN"), ("infinities", "infinite")):
        words += [f"{value[key]:,} {word}"] if value.get(key) else []
    return ", ".join(words)


def _first(value: dict[str, Any]) -> str:
    words = list(map(quoted if value["dtype"] in ("bytes", "str") else _number, value["first"]))
    if not value["shape"]:
        return words[0]
    return f"[{', '.join(words + ['...'] * (math.prod(value['shape']) > len(words)))}]"


def _number(number: Any) -> str:
    if isinstance(number, list):
        return f"{complex(*map(float, number)):.6g}"
    return f"{number:.6g}" if isinstance(number, float) else str(number)


def _truncated(text: str, limit: int) -> str:
    return text[:limit] + ("..." if len(text) > limit else "")


def _to_json(facts: Any, *, ascii_only: bool = True) -> str:
    return json.dumps(_json_safe(facts), ensure_ascii=ascii_only)


def _json_safe(node: Any) -> Any:
    """Turns what JSON cannot represent, such as a date or NaN in a model's YAML, into text."""
    if isinstance(node, dict):
        return {_json_safe(key): _json_safe(item) for key, item in node.items()}
    if isinstance(node, (list, tuple)):
        return [_json_safe(item) for item in node]
    if isinstance(node, int) and abs(node) >= 2**64:
        return hex(node)
    is_plain = (
        math.isfinite(node) if isinstance(node, float) else isinstance(node, (str, int, type(None)))
    )
    return node if is_plain else str(node)
