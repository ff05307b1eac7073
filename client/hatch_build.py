"""Adds the package and its license, which lie above this folder in a checkout.

A fixed path in pyproject.toml could not serve both a checkout and an sdist.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Sources(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        here = Path(self.root)
        top = here if (here / "PKG-INFO").exists() else here.parent
        is_sdist = self.target_name == "sdist"
        for path in sorted((top / "src" / "tensorferry").rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                name = path.relative_to(top if is_sdist else top / "src")
                # Resolved, as some are links that an sdist would leave dangling.
                build_data["force_include"][str(path.resolve())] = name.as_posix()
        if top != here:  # in an unpacked sdist, hatchling finds the license by itself
            files = build_data["force_include" if is_sdist else "extra_metadata"]
            files[str(top / "LICENSE")] = "LICENSE"
