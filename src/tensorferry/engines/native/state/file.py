"""The state file, and the folder beside it that holds a copy of each deployed archive."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import io
import json
import math
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from tensorferry.errors import Error, printable, quoted

FORMAT = 1
MAX_WORKERS = 1024
MAX_BATCH_SIZE = 2**16
TIMES = ("max_batch_delay", "response_timeout", "startup_timeout")

_COUNTS = {"workers": MAX_WORKERS, "max_workers": MAX_WORKERS, "batch_size": MAX_BATCH_SIZE}
_COPY_NAME = re.compile(r"[\w.-]+\.mar", re.ASCII)


@dataclasses.dataclass
class VersionState:
    checksum: str
    archive: str = ""  # the name of its copy, if it was deployed
    chosen: dict[str, Any] = dataclasses.field(default_factory=dict)  # as `plan` takes them


@dataclasses.dataclass
class ModelState:
    default: str = ""  # empty until the operator has switched it
    earlier_defaults: list[str] = dataclasses.field(default_factory=list)
    seen: list[str] = dataclasses.field(default_factory=list)  # checksums, as of that switch
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)  # for later deploys
    versions: dict[str, VersionState] = dataclasses.field(default_factory=dict)
    removed: dict[str, str] = dataclasses.field(default_factory=dict)  # versions, by checksum


State = dict[str, ModelState]  # by the model's name


def short(checksum: str) -> str:
    """As much of a checksum as the file holds."""
    return checksum[:16]


class StateFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.copies = path.with_name(f"{path.name}.archives")

    def read(self) -> State:
        """Empty if there is no file yet."""
        try:
            return _parsed(json.loads(self.path.read_bytes()))
        except FileNotFoundError:
            return {}
        except OSError as error:
            problem = f"cannot be read ({error.strerror})"
        except _Newer as newer:
            problem = f"has format {newer}, from a later tensorferry; this one reads {FORMAT}"
        except (ValueError, RecursionError) as error:
            problem = f"is damaged ({error})"
        advice = "To start from the archives alone, delete it or give another --state-file"
        raise Error(printable(f"the state file {self.path} {problem}. {advice}"))

    def update(self, before: State, changed: State) -> list[str]:
        """Write the `changed` models, and leave the others as they are in the file.

        Returns the models that are not written, as another server has changed them since `before`.
        """
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with _locked(self.path.parent):
            old = self.read()
            taken = [n for n in changed if old.get(n) not in (before.get(n), changed[n])]
            new = old | {name: model for name, model in changed.items() if name not in taken}
            if new != old:
                _replace(self.path, io.BytesIO(_text(new).encode()), "")
                self._delete_copies(_copies_in(old) - _copies_in(new))
        return taken

    def add_copy(self, name: str, archive: BinaryIO) -> None:
        self.copies.mkdir(parents=True, exist_ok=True)
        _replace(self.copies / name, archive, secrets.token_hex(4))

    def _delete_copies(self, names: set[str]) -> None:
        """Any other file there may be the user's, or the last copy from a lost state file."""
        for name in filter(None, names):
            with contextlib.suppress(OSError):
                (self.copies / name).unlink()


def copy_name(name: str, version: str, checksum: str) -> str:
    label = re.sub(r"[^A-Za-z0-9_.-]", "_", f"{name}-{version}")[:100]
    return f"{label}-{short(checksum)}.mar"


def _copies_in(state: State) -> set[str]:
    return {version.archive for model in state.values() for version in model.versions.values()}


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _replace(path: Path, content: BinaryIO, tag: str) -> None:
    """The file is whole at every moment, even if the power fails. `tag` sets apart its draft."""
    draft = path.with_name(f".{path.name}{tag}.draft")
    try:
        draft.unlink(missing_ok=True)
        with draft.open("xb") as file:
            shutil.copyfileobj(content, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise
    with contextlib.suppress(OSError), contextlib.ExitStack() as closing:
        folder = os.open(path.parent, os.O_RDONLY)
        closing.callback(os.close, folder)
        os.fsync(folder)


def _text(state: State) -> str:
    def without_blanks(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in fields if value}

    models = {n: dataclasses.asdict(state[n], dict_factory=without_blanks) for n in sorted(state)}
    return json.dumps({"format": FORMAT, "models": models}, indent=2) + "\n"


class _Newer(Exception):
    pass


def _parsed(document: Any) -> State:
    """Raises ValueError."""
    number = _checked(document, dict, "the file").get("format")
    if _checked(number, int, "format") > FORMAT:
        raise _Newer(number)
    if number < 1:
        raise ValueError("expected a format of 1 or more")
    models = _checked(document.get("models"), dict, "models")
    return {name: _model(fields) for name, fields in models.items()}


def _model(fields: Any) -> ModelState:
    model = ModelState(**_fields(fields, ModelState(), "a model"))
    for text in [*model.earlier_defaults, *model.seen, *model.removed.values()]:
        _checked(text, str, "each version and checksum")
    _check_choices(model.sizes)
    model.versions = {number: _version(each) for number, each in model.versions.items()}
    return model


def _version(fields: Any) -> VersionState:
    given = _fields(fields, VersionState(""), "a version")
    _checked(given.get("checksum"), str, "checksum")
    version = VersionState(**given)
    if version.archive and not _COPY_NAME.fullmatch(version.archive):
        raise ValueError(f"expected archive to be a .mar file's name: {quoted(version.archive)}")
    _check_choices(version.chosen)
    return version


def _fields(fields: Any, blank: object, what: str) -> Mapping[str, Any]:
    """The fields, if each is one of those in `blank`, and has its type."""
    for key, value in _checked(fields, dict, what).items():
        if key not in vars(blank):
            raise ValueError(f"{what} has the unknown field {quoted(key)}")
        _checked(value, type(vars(blank)[key]), key)
    return dict(fields)


def _check_choices(chosen: Mapping[str, Any]) -> None:
    for key, value in chosen.items():
        if key in _COUNTS:
            is_valid = type(value) is int and int(key != "workers") <= value <= _COUNTS[key]
        elif key in TIMES:
            is_valid = type(value) in (int, float) and 0 < value < math.inf
        else:
            is_valid = key == "handler" and type(value) is str
        if not is_valid:
            raise ValueError(f"{quoted(key)} cannot be {quoted(value)}")
    if "max_workers" in chosen and not chosen.get("workers", math.inf) <= chosen["max_workers"]:
        raise ValueError("expected workers to be given, and no more than max_workers")


def _checked(value: Any, kind: type, what: str) -> Any:
    if type(value) is not kind:
        names = {dict: "an object", list: "a list", str: "text", int: "a whole number"}
        raise ValueError(f"expected {what} to be {names[kind]}, got {quoted(value)}")
    return value
