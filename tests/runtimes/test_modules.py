"""Imports every module, because ruff and mypy accept some code that Python 3.9 refuses."""

import importlib
import pkgutil

import tensorferry

NEED_RAY = [
    "archives",
    "frontend",
    "gpus",
    "models",
    "node",
    "ray_internals",
    "replica",
    "supervisor",
    "watch",
]
NEED_AN_EXTRA = [
    "tensorferry.bench.chart",
    "tensorferry.engines.native.reporting.spans",
    *(f"tensorferry.engines.ray.{name}" for name in NEED_RAY),
]


def test_every_module_imports():
    names = [module.name for module in pkgutil.walk_packages(tensorferry.__path__, "tensorferry.")]
    assert "tensorferry.engines.store" in names
    for name in names:
        if name not in NEED_AN_EXTRA:
            importlib.import_module(name)
