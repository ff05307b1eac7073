"""Imports every module, because ruff and mypy accept some code that Python 3.9 refuses."""

import importlib
import pkgutil

import tensorferry


def test_every_module_imports():
    names = [module.name for module in pkgutil.walk_packages(tensorferry.__path__, "tensorferry.")]
    assert "tensorferry.engines.store" in names
    for name in names:
        if not name.startswith("tensorferry.engines.ray."):  # Ray itself needs a later Python
            importlib.import_module(name)
