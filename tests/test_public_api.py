"""What is promised for good. Add to tests/data/public-api.txt; never change or drop a line."""

import dataclasses
import inspect

import click

import tensorferry
from tensorferry.cli import main
from tests.paths import ROOT


def call(name, function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return f"{name}{inspect.Signature([p for p in bare if p.name != 'self'])}"


def python_names():
    for name in tensorferry.__all__:
        item = getattr(tensorferry, name)
        if inspect.isfunction(item):
            yield call(name, item)
        elif issubclass(item, Exception):
            yield f"{name}: {', '.join(base.__name__ for base in item.__bases__)}"
        else:
            if name not in ("Server", "TensorHandler"):  # made by serve, and by TorchServe
                yield call(name, item)
            fields = (
                {f.name for f in dataclasses.fields(item)} if dataclasses.is_dataclass(item) else ()
            )
            for key, member in vars(item).items():
                if not key.startswith("_") and key not in fields:
                    yield call(f"{name}.{key}", member) if callable(member) else f"{name}.{key}"


def flags():
    for name, command in {"": main, **main.commands}.items():
        for p in command.params:
            spelled = p.name.upper() if isinstance(p, click.Argument) else " ".join(p.opts)
            yield " ".join(filter(None, ["tensorferry", name, spelled]))


def test_the_public_names_and_flags():
    pinned = (ROOT / "tests" / "data" / "public-api.txt").read_text().splitlines()
    assert [*python_names(), *flags()] == pinned
