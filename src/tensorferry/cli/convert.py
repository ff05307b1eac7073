"""tensorferry convert"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from tensorferry.cli.options import FILE, dtype_option, pick_option
from tensorferry.cli.saving import BY_ENDING, replace_file
from tensorferry.errors import Error, printable, quoted
from tensorferry.files.detect import Format
from tensorferry.interop.bounds import within

_TARGETS = [*dict.fromkeys(BY_ENDING.values()), Format.TRITON_REQUEST, Format.TRITON_RESPONSE]


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=FILE)
@click.argument("target", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--to",
    type=click.Choice([kind.value for kind in _TARGETS]),
    help="The format, if TARGET's name does not show it.",
)
@click.option("--record", type=click.IntRange(1), help="Take only this request or example.")
@pick_option
@dtype_option
@click.option("--name", help="Give this name to a value that has none.")
@click.option("--model", help="The model's name, in a warmup file or a Triton response.")
@click.option(
    "--signature", help="The signature's name, in a warmup file.  [default: serving_default]"
)
def convert(
    sources: tuple[Path, ...],
    target: Path,
    to: str | None,
    record: int | None,
    pick: str | None,
    dtype: str | None,
    name: str | None,
    **facts: str | None,
) -> None:
    """Write a file's tensors in another format, or refuse if anything would be lost.

    SOURCE is any file that inspect reads; a model archive gives its examples. TARGET's
    format comes from its name: .safetensors (the wire format), .npy, .npz, .pt, .pb (TensorProto),
    .json or tf_serving_warmup_requests, which alone can hold several sources.

    Among several tensors, a float --dtype applies only to the floats, and an integer one only to
    the integers.
    """
    kind = Format(to) if to else _format_named(target)
    import torch

    from tensorferry.files.readers import Record, read_file
    from tensorferry.files.writers import left_behind, write_checked
    from tensorferry.interop.casts import cast_tensors, has_fractions
    from tensorferry.interop.leaves import picked
    from tensorferry.wire.structure import unwrapped

    final = getattr(torch, dtype) if dtype else None

    def chosen(value: Any) -> Any:
        if pick is not None:
            value = picked(value, pick)
        if final is not None:
            value = cast_tensors(value, final)
        if name is not None:
            if isinstance(unwrapped(value), dict):
                raise Error("--name is for a value with no names; to rename a part, add --pick")
            value = {name: unwrapped(value)}
        return value

    decimals = final.to_real() if final and has_fractions(final) else None
    records = [found for source in sources for found in read_file(source, decimals).records]
    if not records:
        raise Error("expected something to convert, got a model archive with no examples")
    if record is not None:
        if record > len(records):
            raise Error(f"expected a --record from 1 to {len(records):,}, got {record:,}")
        records = [records[record - 1]]
    given = {key: fact for key, fact in facts.items() if fact is not None}
    with within(f"cannot write {printable(str(target))}"):
        records = [Record(chosen(value), about | given) for value, about in records]
        data, written = write_checked(kind, records)
    replace_file(target, data)

    click.echo(printable(f"{target}: {kind}, {len(data):,} bytes"))
    if size := written[0].facts.get("json_size"):
        click.echo(f"Inference-Header-Content-Length: {size}")
    for note in (note for found in records for note in found.facts.get("notes", [])):
        click.echo(f"note: {note}", err=True)
    if lost := left_behind(records, written):
        click.echo(f"All values were written. Not carried over: {', '.join(lost)}", err=True)


def _format_named(target: Path) -> Format:
    for ending, kind in BY_ENDING.items():
        if target.name.lower().endswith(ending):
            return kind
    if target.suffix == ".mar":
        raise Error("a model archive needs a model; use tensorferry pack --example")
    raise Error(
        f"expected a target whose name ends in {', '.join(BY_ENDING)}, "
        f"got {quoted(target.name)}; name the format with --to"
    )
