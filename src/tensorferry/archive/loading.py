"""`load`: unpack an archive, or stage what `pack` would put in one, and run it in this process."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorferry.archive.pretrained import complete_pretrained
from tensorferry.archive.sources import Model, PathLike, stage_model
from tensorferry.archive.stage import Stage
from tensorferry.archive.used import UsedModels
from tensorferry.errors import Error, quoted
from tensorferry.files.mar import read_archive, unpack, without_tensorferry
from tensorferry.files.members import top_folder
from tensorferry.files.uses import uses_of
from tensorferry.worker.isolation import own_environment
from tensorferry.worker.local import LocalModel

_MODEL_HINT = 'give a model as load(tensorferry.TensorHandler, model="model.pt")'


def load(
    source: PathLike | type[Any],
    *,
    model: Model = None,
    name: str = "model",
    examples: Iterable[Any] = (),
    version: str = "1.0",
    weights: PathLike | None = None,
    extra_files: Iterable[PathLike] = (),
    batch_size: int | None = None,
    config: Mapping[str, Any] | PathLike | None = None,
    store: PathLike | None = None,
    **settings: Any,
) -> LocalModel:
    """Run a handler in this process, with no server, to test it or to step through it.

    `source` is a .mar archive, a handler's .py file or a handler class. With a file or a class, the
    other arguments mean what they do in `pack`, and `settings` are `pack`'s `inputs`, `method`,
    `dtype` and so on.

    The models that the handler `uses` are loaded from `store`. That is by default the archive's own
    folder, or else model_store. For a model with no handler, `source` is `TensorHandler`.

    The examples run first, so they reach a breakpoint before your own call does. An error from a
    hook has your exception as its `__cause__`. Unlike on a server:

    - A call first runs any open stream to its end.
    - Your program's modules stay importable, so a file that the archive lacks may go unnoticed.
    - During a call, all threads see the model's working directory and modules, and the hooks'
      changes to `sys.path`, the environment and torch's default dtype. Yours are then restored.
    - If the GPU fails, every later call does too, until you restart your program.
    """
    handler = _handler_named(source)
    work = Path(tempfile.mkdtemp(prefix="tensorferry-")).resolve()
    remove = _Remover(work)
    if handler is not None:
        stage = Stage(work)
        contents = model, weights, handler, extra_files, examples
        with own_environment({}):  # torch.export sets environment variables
            config = stage_model(stage, *contents, batch_size, config, settings, progress=False)
        complete_pretrained(stage, config, progress=False)
        stage.add_manifest(name, str(version))
        originals = stage.copy_links()
        kind = handler if isinstance(handler, type) else None
        used = UsedModels(Path(store or "model_store"), name, uses_of(config), load)
        try:
            return LocalModel(stage.files, kind, originals, _closing(used, remove), used.lend_to)
        except Error as error:
            error.args = (stage.with_given_paths(str(error), stage.files),)
            raise
    given = [model, weights, batch_size, config, *examples, *extra_files, *settings.values()]
    if any(item is not None for item in given) or (name, version) != ("model", "1.0"):
        raise Error("an archive holds its own model and settings, so give load no other argument")
    archive = read_archive(Path(os.fspath(source)))  # type: ignore[arg-type]
    folder = Path(store or archive.path.parent)
    used = UsedModels(folder, archive.name, uses_of(archive.config), load)
    unpack(archive, work, without_tensorferry(archive.files))
    return LocalModel(work, None, {}, _closing(used, remove), used.lend_to)


def _closing(used: UsedModels, remove: _Remover) -> Callable[[], None]:
    def close() -> None:
        used.close()
        remove()

    return close


def _handler_named(source: object) -> Path | type[Any] | None:
    """The handler's file or class, or None if `source` is an archive."""
    if isinstance(source, type) and hasattr(source, "handle"):
        return source
    path = Path(source) if isinstance(source, (str, os.PathLike)) else None
    suffix = path.suffix.partition(":")[0] if path else ""
    if suffix == ".py":
        return path
    if suffix.lower() in (".mar", ".gz", ".tgz") or (path and top_folder(path)):
        return None
    got = quoted(str(path), 200) if path else getattr(source, "__name__", type(source).__name__)
    raise Error(
        f"expected a .mar archive, a handler's .py file or its class, got {got}; {_MODEL_HINT}"
    )


class _Remover:
    """Deletes the folder when called, when garbage-collected, or at exit."""

    def __init__(self, folder: Path) -> None:
        self._finalizer = weakref.finalize(self, _remove, folder, os.getpid())

    def __call__(self) -> None:
        self._finalizer()


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child inherits finalizers
        shutil.rmtree(folder, ignore_errors=True)
