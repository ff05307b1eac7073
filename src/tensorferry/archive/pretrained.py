"""Completes a staged Hugging Face model, so that its server has nothing to download."""

from __future__ import annotations

import filecmp
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorferry.archive import hub
from tensorferry.archive.stage import Stage
from tensorferry.errors import Error, printable
from tensorferry.files.own_code import check_trust, own_classes
from tensorferry.runner.settings import SECTION


def complete_pretrained(stage: Stage, config: Mapping[str, Any], *, progress: bool) -> None:
    """The checks are here as well as in the default `load`, which a handler may replace."""
    folder = stage.files / "pretrained"
    init = config[SECTION].get("init") or {}
    if not folder.is_dir():
        return
    if "revision" in init:
        raise Error('setting "init": revision has no effect; name the model OWNER/MODEL@REVISION')
    check_trust(folder, init)
    for path, classes in own_classes(folder).items():
        for repository in sorted({name.partition("--")[0] for name in classes if "--" in name}):
            code = hub.download_code(repository, init.get("code_revision"), progress)
            _use_local_code(path, repository, code)


def _use_local_code(config: Path, repository: str, code: list[Path]) -> None:
    """Put another repository's code beside the config, and make the config refer to that."""
    for source in code:
        target = config.with_name(source.name)
        if not target.exists():
            target.symlink_to(source.resolve())
        elif not filecmp.cmp(source, target, shallow=False):
            raise Error(
                printable(
                    f"{config.name} names code in {repository}, whose {source.name} differs from "
                    f"the model's own. Delete the model's, or remove \"{repository}--\" from "
                    f"{config.name} to use it"
                )
            )
    text = config.read_bytes().replace(f'"{repository}--'.encode(), b'"')
    config.unlink()  # it is a link to the user's file
    config.write_bytes(text)
