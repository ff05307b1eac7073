"""Reads TorchServe's `context`, and fills it in for calls that do not come from TorchServe."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ts
from ts.context import RequestProcessor
from ts.metrics.metric_cache_yaml_impl import MetricsCacheYamlImpl


def batch_size_of(context: Any) -> int:
    return context.system_properties["batch_size"] or 1


def version_of(context: Any) -> str:
    return str(context.manifest["model"].get("modelVersion", "1.0"))


def new_metrics(model_name: str, config: str = "") -> Any:
    stock = Path(ts.__file__).parent / "configs" / "metrics.yaml"
    metrics = MetricsCacheYamlImpl(config or str(stock))
    metrics.initialize_cache()
    metrics.model_name = model_name
    return metrics


def import_handler(folder: Path, handler: str) -> Any:
    """The module that a manifest's handler names: the archive's file, or one of TorchServe's."""
    name = Path(handler.partition(":")[0]).name.removesuffix(".py")
    is_stock = not (folder / f"{name}.py").exists() and name.isidentifier()
    return importlib.import_module(f"ts.torch_handler.{name}" if is_stock else name)


def describe_batch(context: Any, ids: Sequence[str], fields: Iterable[str] = ("data",)) -> None:
    """Fill in the context as if these requests had come through TorchServe by gRPC."""
    context.request_ids = context.metrics.request_ids = dict(enumerate(ids))
    context.request_processor = [
        RequestProcessor({name: {"content-type": ""} for name in fields}) for _ in ids
    ]


def describe_example(context: Any) -> None:
    """An example has no id and no headers, but its hooks may ask for them, or set the reply's."""
    context.request_processor = [RequestProcessor({})]


def as_first(context: Any, index: int) -> contextlib.AbstractContextManager[object]:
    """Put a request at index 0 of the context. A hook is not told its request's own index."""
    return _swapped(context, index) if index else _UNCHANGED


_UNCHANGED = contextlib.nullcontext()


@contextlib.contextmanager
def _swapped(context: Any, index: int) -> Iterator[None]:
    def swap() -> None:
        for each in (context.request_ids, context.request_processor):
            each[0], each[index] = each[index], each[0]

    swap()
    try:
        yield
    finally:
        swap()
