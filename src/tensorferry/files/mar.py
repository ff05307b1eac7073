"""What a model archive says of itself, read without running any of it."""

import fnmatch
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import yaml

from tensorferry.errors import DecodeError, Error, TooLarge, printable, quoted
from tensorferry.files.text import decode_text
from tensorferry.files.zips import Zip
from tensorferry.interop.bounds import Budget, within
from tensorferry.interop.json_text import parse_json

MANIFEST = "MAR-INF/MANIFEST.json"
SIGNATURE_FILE = "tensorferry-signature.json"
EXAMPLE_FILES = "example-*.safetensors"

_MAX_JSON_BYTES = 2**22
_MAX_YAML_BYTES = 2**18
_MAX_YAML_NODES = 2**13  # PyYAML is slow
_MAX_YAML_DEPTH = 64
_MAX_DIRECTORY_BYTES = 2**24  # an archive may carry whole packages


class ArchiveFacts(NamedTuple):
    path: Path
    name: str
    version: str
    handler: str
    config: dict[str, Any]
    signature: dict[str, Any] | None
    files: dict[str, int]  # and their sizes

    @property
    def examples(self) -> list[str]:
        return sorted(fnmatch.filter(self.files, EXAMPLE_FILES))


def read_archive(path: Path) -> ArchiveFacts:
    try:
        with path.open("rb") as file:
            return archive_facts(open_archive(file), path)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except DecodeError as error:
        raise DecodeError(
            f"{path} is not a whole model archive ({error}); tensorferry pack makes one"
        ) from None
    except TooLarge as error:
        raise TooLarge(f"{path}: {error}") from None


def open_archive(file: BinaryIO) -> Zip:
    return Zip(file, _MAX_DIRECTORY_BYTES)


def archive_facts(archive: Zip, path: Path) -> ArchiveFacts:
    def text(name: str, limit: int) -> bytes:
        if (size := archive.sizes.get(name, 0)) > limit:
            raise TooLarge(f"expected at most {limit:,} bytes in {quoted(name)}, got {size:,}")
        return archive.read(name, Budget(limit))

    match parse_json(text(MANIFEST, _MAX_JSON_BYTES)):
        case {"model": {"modelName": str(name)} as model}:
            pass
        case _:
            raise DecodeError("its manifest names no model")
    config = signature = None
    if "configFile" in model:
        config = _parse_yaml(text(str(model["configFile"]), _MAX_YAML_BYTES))
    if SIGNATURE_FILE in archive.sizes:
        signature = parse_json(text(SIGNATURE_FILE, _MAX_JSON_BYTES))
    if not isinstance(config or {}, dict) or not isinstance(signature, dict | None):
        raise DecodeError("its config and its signature have to be mappings")
    version, handler = str(model.get("modelVersion", "1.0")), str(model.get("handler", ""))
    return ArchiveFacts(path, name, version, handler, config or {}, signature, archive.sizes)


def _parse_yaml(data: bytes) -> Any:
    with within("its config"):
        text = decode_text(data)
    try:
        _check_yaml_size(text)
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        cause = printable(" ".join(str(error).split())[:300])
        raise DecodeError(f"its config is not valid YAML: {cause}") from None


def _check_yaml_size(text: str) -> None:
    """Count the nodes as they will be once aliases, which can nest, are written out."""
    total, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // 64
            total += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            sizes[event.anchor] = _MAX_YAML_NODES  # should it hold itself
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        if total > _MAX_YAML_NODES or len(opened) > _MAX_YAML_DEPTH:
            raise TooLarge(
                f"expected a config of at most {_MAX_YAML_NODES:,} values in {_MAX_YAML_DEPTH} "
                "levels, got more; put long tables in an extra file"
            )
