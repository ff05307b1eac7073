"""What a model archive says of itself, read without running any of it."""

import json
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from tensorferry.errors import Error

MANIFEST = "MAR-INF/MANIFEST.json"
SIGNATURE_FILE = "tensorferry-signature.json"
EXAMPLE_FILES = "example-*.safetensors"

_MAX_TEXT_BYTES = 2**24


class ArchiveFacts(NamedTuple):
    path: Path
    name: str
    version: str
    handler: str
    config: dict[str, Any]
    signature: dict[str, Any] | None
    files: dict[str, int]  # and their sizes


def read_archive(path: Path) -> ArchiveFacts:
    try:
        with zipfile.ZipFile(path) as archive:
            files = {info.filename: info.file_size for info in archive.infolist()}

            def text(name: str) -> bytes:
                if files[name] > _MAX_TEXT_BYTES:
                    raise ValueError(f"{name} is over the limit of {_MAX_TEXT_BYTES:,} bytes")
                return archive.read(name)

            model = json.loads(text(MANIFEST))["model"]
            config = yaml.safe_load(text(model["configFile"])) if "configFile" in model else None
            return ArchiveFacts(
                path,
                model["modelName"],
                str(model.get("modelVersion", "1.0")),
                model.get("handler", ""),
                dict(config or {}),
                json.loads(text(SIGNATURE_FILE)) if SIGNATURE_FILE in files else None,
                files,
            )
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except KeyError as error:
        problem = f"it has no {error}"
    except (zipfile.BadZipFile, ValueError, TypeError, yaml.YAMLError) as error:
        problem = str(error)
    raise Error(f"{path} is not a whole model archive ({problem}); tensorferry pack makes one")
