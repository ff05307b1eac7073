"""ruff and mypy pass some code that an old Python refuses, so let that Python read it all."""

import importlib
import pkgutil

import tensorferry


def test_every_module_imports():
    names = [module.name for module in pkgutil.walk_packages(tensorferry.__path__, "tensorferry.")]
    assert "tensorferry.server.store" in names
    for name in names:
        if not name.endswith(".__main__"):
            importlib.import_module(name)
