"""Packages that may be absent: the distribution tensorferry-client brings only NumPy and gRPC."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

_MODEL_SIDE = ("torch", "ts")
_GET_EVERYTHING = (
    "install the complete tensorferry, with `pip install .` at the top of its repository. "
    "If you have tensorferry-client, which can only call models, uninstall that first"
)


def is_installed(module: str) -> bool:
    """Does not import the module. A bare folder that pip has left behind does not count."""
    if module in sys.modules:
        return sys.modules[module] is not None
    spec = find_spec(module)
    return spec is not None and spec.origin is not None


def has_model_side() -> bool:
    return all(map(is_installed, _MODEL_SIDE))


def is_carried(module: str) -> bool:
    """Whether this copy of tensorferry has the module. An archive's has only a worker's folders."""
    return Path(__file__).with_name(module.partition(".")[0]).is_dir()


def missing(module: str | None, needed_by: str, advice: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f"{needed_by} needs {'TorchServe' if module == 'ts' else module}, which is not installed; "
        f"{advice}",
        name=module,
    )


@contextlib.contextmanager
def importing_model_side(needed_by: str) -> Iterator[None]:
    """Wraps imports of the serving code, so that a missing package's error says what to install."""
    for module in _MODEL_SIDE:  # checked now, as some parts would import these only much later
        if not is_installed(module):
            raise missing(module, needed_by, _GET_EVERYTHING)
    try:
        yield
    except ModuleNotFoundError as error:
        raise missing(error.name, needed_by, _GET_EVERYTHING) from error
