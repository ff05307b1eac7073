"""A Hugging Face model's files: which of them an archive needs, and their download."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from tensorferry.archive.progress import say, step
from tensorferry.errors import Error, printable
from tensorferry.files.disk import parsing

_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\S+))?")
_MODEL_SUFFIXES = (".pt", ".pt2", ".pth", ".bin", ".ckpt", ".onnx", ".safetensors", ".py", ".mar")
_OTHER_FRAMEWORKS = (".h5", ".msgpack", ".ot", ".onnx", ".tflite", ".gguf", ".mar")
_PICKLED_WEIGHTS = (".bin", ".pt", ".pth")
# The subfolders that transformers reads, and Python packages.
_KNOWN_SUBFOLDER = re.compile(
    r"(additional_chat_templates|custom_generate|\w+_tokenizer)/.+|\w+/__init__\.py"
)

# Chooses among the names of a model's files. Its second argument gives a file's path on disk.
Choice = Callable[[Collection[str], Callable[[str], Path]], list[str]]


class _Download(NamedTuple):
    commit: str
    listing: list[str]  # all of the commit's files, wanted or not


def files_in(folder: Path) -> list[str]:
    """The files to pack, as paths relative to the folder."""
    paths = [*folder.glob("*"), *folder.glob("[!.]*/**/*")]
    names = sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())
    return _model_files(names, folder.joinpath)


def download(name: str, progress: bool) -> Path:
    """A Hugging Face model, if the name looks like `owner/model` rather than a mistyped path."""
    parts = _NAME.fullmatch(name)
    if not parts or name.endswith(_MODEL_SUFFIXES) or Path(parts["repository"]).parent.is_dir():
        raise Error(
            f"there is no file or folder {name}; a Hugging Face name is OWNER/MODEL or "
            "OWNER/MODEL@REVISION"
        )
    try:
        return _fetch(parts["repository"], parts["revision"], _model_files, progress)
    except Error as error:
        raise Error(f"there is no file or folder {name}, and {error}") from error


def download_code(repository: str, revision: str | None, progress: bool) -> list[Path]:
    """The Python files at the top of a repository."""

    def choose(names: Collection[str], _: object) -> list[str]:
        return [name for name in names if name.endswith(".py") and "/" not in name]

    return sorted(_fetch(repository, revision, choose, progress).glob("*.py"))


def _model_files(names: Collection[str], path_of: Callable[[str], Path]) -> list[str]:
    """One set of weights and all the other files, at the top and in the subfolders in use.

    Other subfolders hold such things as training checkpoints and exports for other runtimes.
    """
    subfolders = {name.partition("/")[0] for name in names if _KNOWN_SUBFOLDER.fullmatch(name)}
    subfolders.update(path.partition("/")[0] for path in _module_paths(names, path_of))
    paths = [PurePosixPath(name) for name in names]
    with_safetensors = {path.parent for path in paths if path.suffix == ".safetensors"}

    def is_wanted(path: PurePosixPath) -> bool:
        if any(part.startswith(".") for part in path.parts) or path.suffix in _OTHER_FRAMEWORKS:
            return False
        if path.suffix in _PICKLED_WEIGHTS and path.parent in with_safetensors:
            return False
        return len(path.parts) == 1 or path.parts[0] in subfolders

    return [str(path) for path in paths if is_wanted(path)]


def _module_paths(names: Collection[str], path_of: Callable[[str], Path]) -> list[str]:
    """Where a sentence-transformers model keeps its layers, such as 1_Pooling and 2_Dense."""
    paths: list[str] = []
    if "modules.json" in names:
        text = path_of("modules.json").read_bytes()
        with parsing("the model's modules.json is damaged"):
            paths += [str(module["path"]) for module in json.loads(text)]
    if "router_config.json" in names:
        text = path_of("router_config.json").read_bytes()
        with parsing("the model's router_config.json is damaged"):
            paths += json.loads(text)["types"]
    return paths


def _fetch(repository: str, revision: str | None, choose: Choice, progress: bool) -> Path:
    """A folder with all the chosen files of one commit.

    `snapshot_download` is no use here: when it fails, it may return whatever the cache holds.
    """
    try:
        import huggingface_hub
    except ImportError:
        raise Error(f"to download {repository}, run: pip install transformers") from None
    earlier = _earlier_download(repository, revision)
    is_offline = huggingface_hub.constants.HF_HUB_OFFLINE
    try:
        with step(f"Fetching {repository}", shown=progress):
            if earlier and (is_offline or earlier.commit == revision):
                found = earlier
            else:
                info = huggingface_hub.HfApi().model_info(repository, revision=revision)
                found = _Download(str(info.sha), [file.rfilename for file in info.siblings or ()])
            options: dict[str, Any] = {"revision": found.commit, "local_files_only": is_offline}
            get = functools.partial(huggingface_hub.hf_hub_download, repository, **options)
            wanted = choose(found.listing, lambda name: Path(get(name)))
            folders = [Path(get(name)).parents[name.count("/")] for name in wanted]
    except Exception as error:
        raise Error(_failure(repository, error, earlier, revision)) from error
    if not folders:
        raise Error(f"{repository} on Hugging Face has no file to pack")
    _record(repository, revision, found)
    if is_offline and found.commit != revision:
        say(f"warning: offline, so {repository}@{found.commit} may not be the latest commit")
    elif progress:
        say(f"note: took {repository}@{found.commit}")
    return folders[0]


def _failure(
    repository: str, error: Exception, earlier: _Download | None, revision: str | None
) -> str:
    # For any file that it could not get, huggingface_hub's own error blames the connection.
    cause = (error.__cause__ or error) if isinstance(error, FileNotFoundError) else error
    reason = " ".join(str(cause).split()).rstrip(".") or type(cause).__name__
    text = f"downloading {repository} from Hugging Face failed: {reason}"
    if earlier and earlier.commit != revision:
        text += f". The commit that you downloaded before is {repository}@{earlier.commit}"
    return printable(text)


def _record(repository: str, revision: str | None, found: _Download) -> None:
    """Keep the list of files, as a cache alone does not show whether some are missing."""
    with contextlib.suppress(OSError):  # without it, the next pack needs the network
        for name in (revision, found.commit):
            _record_path(repository, name).write_text(json.dumps(found))


def _earlier_download(repository: str, revision: str | None) -> _Download | None:
    with contextlib.suppress(OSError, ValueError):
        return _Download(*json.loads(_record_path(repository, revision).read_bytes()))
    return None


def _record_path(repository: str, revision: str | None) -> Path:
    import huggingface_hub

    key = hashlib.sha256(f"{repository}@{revision or 'main'}".encode()).hexdigest()
    return huggingface_hub.cached_assets_path("tensorferry") / f"{key}.json"
