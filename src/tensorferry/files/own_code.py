"""The Python classes of its own that a Hugging Face folder names, under `auto_map`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorferry.errors import Error, printable, quoted
from tensorferry.files.disk import parsing

_CONFIGS = (
    "config.json",
    "tokenizer_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)


def own_classes(folder: Path) -> dict[Path, list[str]]:
    """For each config that names some, its classes as `module.Class` or `REPOSITORY--module.Class`.

    Subfolders count in a sentence-transformers model, which may keep its networks there.
    """
    pattern = "**/*.json" if (folder / "modules.json").is_file() else "*.json"
    configs = sorted(path for path in folder.glob(pattern) if path.name in _CONFIGS)
    found = {path: _classes_in(path) for path in configs}
    return {path: classes for path, classes in found.items() if classes}


def check_trust(folder: Path, init: Mapping[str, Any]) -> None:
    """Without trust, transformers would take its own class of that name, and say nothing."""
    if init.get("trust_remote_code") is True:
        return
    for path, classes in own_classes(folder).items():
        raise Error(
            f"the model brings its own code: auto_map in {printable(path.name)} names "
            f"{quoted(', '.join(classes), 200)}. If you trust that code, allow it with the setting "
            "init: {trust_remote_code: true}"
        )


def _classes_in(config: Path) -> list[str]:
    classes: list[str] = []

    def collect(section: dict[str, Any]) -> dict[str, Any]:
        names = section.get("auto_map") or ()
        for entry in names.values() if isinstance(names, dict) else names:
            # A tokenizer has a slow class and a fast one, and either may be null.
            classes.extend(map(str, filter(None, entry if isinstance(entry, list) else [entry])))
        return section

    text = config.read_bytes()
    with parsing(f"the model's {config.name} is damaged"):
        json.loads(text, object_hook=collect)  # a processor's parts have sections of their own
    return classes
