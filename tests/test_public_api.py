"""What is promised. Add to tests/data/public-api.txt; to change a line is a break to announce."""

import dataclasses
import inspect

import click
import pytest

import tensorferry
from tensorferry.bench.options import make_parser
from tensorferry.cli import main
from tensorferry.worker.local import LocalModel
from tests.paths import ROOT


def call(name, function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return f"{name}{inspect.Signature([p for p in bare if p.name != 'self'])}"


def python_names():
    exported = {name: getattr(tensorferry, name) for name in tensorferry.__all__}
    for name, item in (exported | {"LocalModel": LocalModel}).items():
        if inspect.isfunction(item):
            yield call(name, item)
        elif issubclass(item, Exception):
            yield f"{name}: {', '.join(base.__name__ for base in item.__bases__)}"
        else:
            if name not in ("Server", "LocalModel", "TensorHandler"):  # which users do not make
                yield call(name, item)
            fields = (
                {f.name for f in dataclasses.fields(item)} if dataclasses.is_dataclass(item) else ()
            )
            for key, member in vars(item).items():
                if not key.startswith("_") and key not in fields:
                    yield call(f"{name}.{key}", member) if callable(member) else f"{name}.{key}"


def flags():
    for action in make_parser()._actions:  # bench has argparse's flags, and not click's
        if action.dest != "help":
            yield f"tensorferry bench {' '.join(action.option_strings) or action.dest.upper()}"
    for name, command in {"": main, **main.commands}.items():
        for p in command.params if name != "bench" else ():
            spelled = p.name.upper() if isinstance(p, click.Argument) else " ".join(p.opts)
            yield " ".join(filter(None, ["tensorferry", name, spelled]))


def still_holds(pinned, current):
    """A later parameter may follow the pinned ones, if a caller can leave it out."""
    if pinned.endswith(rest := ", **settings)") and current.endswith(rest):
        return still_holds(pinned.removesuffix(rest) + ")", current.removesuffix(rest) + ")")
    added = current.removeprefix(pinned.removesuffix(")") + ", ").removeprefix("*, ")
    is_longer = pinned.endswith(")") and added != current
    return current == pinned or (is_longer and all("=" in p for p in added.split(", ")))


def test_the_public_names_and_flags():
    pinned = (ROOT / "tests" / "data" / "public-api.txt").read_text().splitlines()
    current = [*python_names(), *flags()]
    assert [line for line in current if line not in pinned] == []
    assert [line for line in pinned if not any(still_holds(line, now) for now in current)] == []


@pytest.mark.parametrize(
    ("current", "holds"),
    [
        ("f(a, *, b=1, c=2)", True),
        ("f(a, *, b=1, c)", False),
        ("f(a, *, c=2, b=1)", False),
        ("f(a, *, b=10)", False),
        ("f(a)", False),
    ],
)
def test_what_counts_as_a_break(current, holds):
    assert still_holds("f(a, *, b=1)", current) is holds
