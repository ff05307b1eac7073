"""The models that a handler calls, run in its own process for `pack` and `load`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from tensorferry.errors import Error, printable
from tensorferry.files.mar import read_archive
from tensorferry.files.uses import check_uses, uses_of
from tensorferry.runner.sessions.keeper import HOW_TO_SHARE
from tensorferry.torch_internals import outside_modes
from tensorferry.worker.isolation import runs_in_another_thread
from tensorferry.worker.pipelines import ONLY_IN_A_HOOK


def check_store_has(store: Path, name: str, uses: Collection[str]) -> None:
    """Refuse a missing archive or a circle, among all that the model uses in any way."""
    found = {name: uses}
    waiting = [(name, each) for each in uses]
    while waiting:
        user, used = waiting.pop()
        if used in found:
            continue
        if not (path := store / f"{used}.mar").is_file():
            text = (
                f'model "{user}" uses the model "{used}", but there is no {path}; pack that first'
            )
            raise Error(printable(text))
        found[used] = uses_of(read_archive(path).config)
        waiting += ((used, each) for each in found[used])
    check_uses(found.items())


class UsedModels:
    """`load` takes an archive's path."""

    def __init__(
        self, store: Path, user: str, uses: Collection[str], load: Callable[[Path], Any]
    ) -> None:
        check_store_has(store, user, uses)
        self._models = {}
        for name in uses:
            try:
                self._models[name] = load(store / f"{name}.mar")
            except Error as error:
                raise Error(printable(f'the model "{name}" does not load: {error}')) from error

    def lend_to(self, context: Any) -> None:
        """Let the handler that gets this context call them."""
        context.tensorferry_call_model = functools.partial(self._call, context)

    def _call(self, context: Any, name: str, value: Any, outputs: Iterable[str] | None) -> Any:
        if runs_in_another_thread():  # its hook, which may be waiting for this thread
            raise Error(ONLY_IN_A_HOOK)
        if self._models[name]._needs_session:
            raise Error(
                f'the model "{name}" has state, and call_model has no session. {HOW_TO_SHARE}'
            )
        request_id = (context.request_ids or {}).get(0)
        with outside_modes():  # the caller's casts and trials are not the other model's
            return self._models[name].predict(value, outputs=outputs, request_id=request_id)

    def close(self) -> None:
        for model in self._models.values():
            model.close()
