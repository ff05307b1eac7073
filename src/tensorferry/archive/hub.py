"""Downloads a Hugging Face model by name."""

import re
from pathlib import Path

from tensorferry.archive.stage import pretrained_files
from tensorferry.errors import Error

_FILE_SUFFIXES = (".pt", ".pt2", ".pth", ".bin", ".ckpt", ".onnx", ".safetensors", ".py", ".mar")


def may_be_a_name(text: str) -> bool:
    """Whether a path that does not exist may be meant as `owner/model`."""
    shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text) and not text.endswith(_FILE_SUFFIXES)
    return bool(shaped) and not Path(text).parent.is_dir()


def download(name: str) -> Path:
    try:
        import huggingface_hub
    except ImportError:
        raise Error(f"to download {name}, install transformers: pip install transformers") from None
    try:
        wanted = pretrained_files(huggingface_hub.list_repo_files(name))
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))
    except Exception as error:
        try:
            return Path(huggingface_hub.snapshot_download(name, local_files_only=True))
        except Exception:
            reason = str(error).strip().partition("\n")[0]
            raise Error(
                f"{name} is no file or folder here, and Hugging Face did not give it: {reason}"
            ) from error
