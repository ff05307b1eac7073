"""Keeps TorchServe's worker from changing requests before the handler sees them."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from typing import Any

from ts.model_loader import TsModelLoader
from ts.service import Service

from tensorferry.worker import probes


class Repeated(list[Any]):
    """The values of a form's field that was given more than once."""


def bypass_envelope(context: Any) -> str | None:
    """Remove the server's `service_envelope` from around the handler, and return its name.

    TorchServe's envelopes fail a whole batch on any body but their own, our messages included, and
    KServe's two drop all but a batch's first request. So the handler reads those formats itself.
    """
    loader = _loader_variables(context)
    if "envelope_instance" not in loader:
        return None
    loader["service"]._entry_point = loader["envelope_instance"]._handle_fn
    return str(loader["envelope"])


def keep_probes_apart(context: Any) -> None:
    if loader := _loader_variables(context):
        probes.intercept(loader["service"])


def _loader_variables(context: Any) -> Mapping[str, Any]:
    """Only the loader that is calling `initialize` holds the service, so we look in its frame."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not TsModelLoader.load.__code__:
        frame = frame.f_back
    loader = frame.f_locals if frame else {}
    return loader if "service" in loader and loader["service"].context is context else {}


def keep_fields_as_sent() -> None:
    """Stop the worker from parsing JSON without limits, and from dropping repeated form fields."""
    os.environ["TS_DECODE_INPUT_REQUEST"] = "false"
    retrieve = Service.retrieve_data_for_inference

    def retrieve_all(batch: list[dict[str, Any]]) -> Any:
        headers, rows, ids = retrieve(batch)
        for request, row in zip(batch, rows):
            if len(row) < len(request["parameters"]):
                values = {name: Repeated() for name in row}
                for field in request["parameters"]:
                    values[field["name"]].append(field["value"])
                row.update({name: each for name, each in values.items() if len(each) > 1})
        return headers, rows, ids

    Service.retrieve_data_for_inference = staticmethod(retrieve_all)
