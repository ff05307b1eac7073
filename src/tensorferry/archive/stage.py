"""The folder that becomes an archive. Large files are linked into it, not copied."""

from __future__ import annotations

import inspect
import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorferry
from tensorferry.archive import entry, hub
from tensorferry.errors import Error, quoted
from tensorferry.files.mar import BATCHING_FILE, MANIFEST, SIGNATURE_FILE, WORKER_FOLDERS
from tensorferry.files.models import ModelFormat, model_format, onnx_side_files
from tensorferry.runner.loading import weights_alone

_DEFAULT_HANDLER = "import tensorferry\n\n\nclass Handler(tensorferry.TensorHandler):\n    pass\n"
_SUFFIXES = {ModelFormat.EXPORT: ".pt2", ModelFormat.AOT: ".pt2", ModelFormat.ONNX: ".onnx"}


class Stage:
    """`files` is the archiver's --extra-files folder. `options` has its other file arguments."""

    def __init__(self, work: Path) -> None:
        self.work = work
        self.files = work / "files"
        self.options: dict[str, Path] = {}
        self._named = work / "named"
        self._given: dict[str, Path] = {}  # the user's path for each name in the archive
        self._taken = {"tensorferry", "MAR-INF", SIGNATURE_FILE, BATCHING_FILE}
        self.files.mkdir()
        self._named.mkdir()

    def add_tensorferry(self) -> None:
        """What a worker imports, for stock TorchServe. The other engines have it installed."""
        package = Path(tensorferry.__file__).parent
        copy = self.files / "tensorferry"
        for name in WORKER_FOLDERS:
            shutil.copytree(package / name, copy / name, ignore=shutil.ignore_patterns("*.pyc"))
        for module in set(package.glob("*.py")) - {package / "__main__.py"}:
            shutil.copy(module, copy)

    def place(self, name: str, option: str | None = None) -> Path:
        """Reserve a name in the archive, and return the path to write that file to.

        `option` is the archiver's argument that names the file, if it is not an extra file.
        """
        top = Path(name).parts[0]
        if top in self._taken:
            raise Error(f"two things in the archive would be named {quoted(top)}; rename one")
        self._taken.add(top)
        if option is None:
            return self.files / name
        self.options[option] = self._named / name
        return self._named / name

    def add_handler(self, handler: Path | None) -> None:
        if handler is None:
            self.place("tensor_handler.py", "handler").write_text(_DEFAULT_HANDLER)
        else:
            file, _, name = handler.name.partition(":")
            self.add_source(handler.with_name(file))
            self.add_entry(Path(file).stem, name)

    def add_entry(self, module: str, name: str) -> None:
        """Write the file that TorchServe imports, which points it to the handler in `module`."""
        text = Path(entry.__file__).read_text()
        text += f"\n\nglobals().update(entry_point({module!r}, {name!r}, {entry.runtime()!r}))\n"
        path = self.place(f"{module.rpartition('.')[2]}_entry.py", "handler")
        path.write_text(text, encoding="utf-8")

    def add_source(self, path: Path) -> Path:
        """Link a .py file, unless it is staged already: one file may hold handler and model."""
        if path.suffix != ".py" or not re.fullmatch(r"[\w-]+", path.stem):
            raise Error(f"expected a .py file with a plain name, got {path}")
        if (self.files / path.name).resolve() != path.resolve():
            _link(path, self.place(path.name))
        return self.files / path.name

    def add_class(self, source: Path, weights: Path | None) -> None:
        self.options["model-file"] = self.add_source(source)
        if weights is not None:
            self._add_serialized(weights, weights.name)

    def replace_weights(self, path: Path) -> None:
        old = self.options["serialized-file"]
        old.unlink()
        self._taken.remove(old.name)
        name = path.name
        while name in self._taken:
            name = f"_{name}"
        path.rename(self.place(name, "serialized-file"))

    def add_model(self, path: Path, *, has_own_loader: bool) -> None:
        kind = model_format(path)
        if kind is ModelFormat.HUGGING_FACE:
            folder = self.place("pretrained")
            for name in hub.files_in(path):
                _link(path / name, folder / name)
        elif kind in (ModelFormat.CHECKPOINT, ModelFormat.SAFETENSORS):
            if not has_own_loader:
                raise weights_alone(path)
            self._add_serialized(path, path.name)
        else:
            self._add_serialized(path, f"model{_SUFFIXES.get(kind, '.pt')}")
        for name in onnx_side_files(path) if kind is ModelFormat.ONNX else ():
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise Error(f"{path} keeps weights outside its folder, in {quoted(name)}")
            # Several side files may share a subfolder.
            self._taken.discard(Path(name).parts[0] if "/" in name else "")
            _link(path.parent / name, self.place(name))

    def add_extra(self, path: Path) -> None:
        """Add a file, or a folder with all that is in it, under its own name."""
        name = path.absolute().name if path.name not in ("", "..") else path.resolve().name
        target = self.place(name)
        if not path.is_dir():
            _link(path, target)
        elif self.work.resolve().is_relative_to(path.resolve()):
            raise Error(
                f"the extra folder {path} holds the model store or the temporary folder; "
                "give the files that you need from it instead"
            )
        else:
            shutil.copytree(path, target, copy_function=lambda a, b: _link(Path(a), Path(b)))

    def add_examples(self, examples: Mapping[str, bytes]) -> None:
        for name, message in examples.items():
            self.place(f"{name}.safetensors").write_bytes(message)

    def add_manifest(self, name: str, version: str) -> None:
        """Make `files` an unpacked archive, in place of the archiver."""
        about = {"modelName": name, "modelVersion": version}
        for option, path in self.options.items():
            about[option.replace("-file", "File")] = path.rename(self.files / path.name).name
        (self.files / MANIFEST).parent.mkdir()
        (self.files / MANIFEST).write_text(json.dumps({"runtime": "python", "model": about}))

    def copy_links(self) -> dict[Path, Path]:
        """For a handler that may write to its files. Returns each copy's original path."""
        originals = {path: path.resolve() for path in self.files.rglob("*") if path.is_symlink()}
        for path, original in originals.items():
            path.unlink()
            shutil.copy(original, path)
        return originals

    def linked_copy(self, folder: Path) -> None:
        """Copy all that is staged so far into `folder`, keeping links as links."""
        for part in (self.files, self._named):
            shutil.copytree(part, folder, symlinks=True, dirs_exist_ok=True)

    def with_given_paths(self, text: str, folder: Path) -> str:
        """Replace paths inside the temporary `folder` with those that the user gave."""
        for name, given in self._given.items():
            text = text.replace(str(folder / name), str(given))
        return text.replace(f"{folder}{os.sep}", "")

    def _add_serialized(self, path: Path, name: str) -> None:
        _link(path, self.place(name, "serialized-file"))
        self._given[name] = path


def source_of(kind: type[Any]) -> Path:
    """The file that defines a model's class, if a worker could import the class from it."""
    try:
        source = inspect.getsourcefile(kind)
    except (TypeError, OSError):
        source = None
    if source is None or kind.__module__ == "__main__" or kind.__qualname__ != kind.__name__:
        raise Error(
            f"a worker could not import {kind.__qualname__}; define it at the top level of a "
            "module other than the running script, or pack an instance of it"
        )
    return Path(source)


def _link(source: Path, target: Path) -> None:
    if not source.is_file():
        raise Error(f"there is no file {source}")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.symlink_to(source.resolve())
