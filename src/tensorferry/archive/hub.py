"""A Hugging Face model's files: which of them an archive needs, and their download."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from tensorferry.archive.progress import step
from tensorferry.errors import Error

_MODEL_SUFFIXES = (".pt", ".pt2", ".pth", ".bin", ".ckpt", ".onnx", ".safetensors", ".py", ".mar")
_OTHER_FRAMEWORKS = (".h5", ".msgpack", ".ot", ".onnx", ".tflite", ".gguf", ".mar")
_PICKLED_WEIGHTS = (".bin", ".pt", ".pth")


def files_in(folder: Path) -> list[str]:
    return _wanted(file.name for file in folder.iterdir() if file.is_file())


def _wanted(names: Iterable[str]) -> list[str]:
    """The files of a Hugging Face model to keep: one set of weights, and all the other files."""
    top_level = [name for name in names if "/" not in name and not name.startswith(".")]
    has_safetensors = any(name.endswith(".safetensors") for name in top_level)
    unwanted = _OTHER_FRAMEWORKS + (_PICKLED_WEIGHTS if has_safetensors else ())
    return [name for name in top_level if not name.endswith(unwanted)]


def download(name: str, progress: bool) -> Path:
    """A Hugging Face model, if the name looks like `owner/model` rather than a mistyped path."""
    is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not name.endswith(_MODEL_SUFFIXES)
    if not is_name or Path(name).parent.is_dir():
        raise Error(f"there is no file or folder {name}; a Hugging Face name is OWNER/MODEL")
    try:
        import huggingface_hub
    except ImportError:
        raise Error(f"to download {name}, install transformers: pip install transformers") from None
    with step(f"Fetching {name}", shown=progress):
        try:
            wanted = _wanted(huggingface_hub.list_repo_files(name))
            return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))
        except Exception as error:
            with contextlib.suppress(Exception):  # when offline, use an earlier download
                config = huggingface_hub.hf_hub_download(name, "config.json", local_files_only=True)
                return Path(config).parent
            reason = str(error).strip().partition("\n")[0]
            raise Error(
                f"there is no file or folder {name}, and downloading it from Hugging Face failed: "
                f"{reason}"
            ) from error
