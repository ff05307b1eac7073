"""Applies the settings to a loaded model, and reads the model's signature."""

from __future__ import annotations

import inspect
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import torch

from tensorferry.errors import Error, quoted, suggestion
from tensorferry.runner.casting import cast_weights
from tensorferry.runner.loading import hugging_face
from tensorferry.runner.loading.exported import ExportedModel
from tensorferry.runner.loading.graph import GraphModel, numbered_names
from tensorferry.runner.settings import Settings
from tensorferry.wire.signature import Signature, Spec

ANYTHING = Signature(takes_other_inputs=True)


def apply_settings(model: Any, settings: Settings) -> None:
    """Apply every setting except `compile`, which has to wait until after the trials."""
    if isinstance(model, GraphModel):
        fixed: dict[str, object] = {"method": settings.method}
        if not isinstance(model, ExportedModel):
            fixed |= {"dtype": settings.dtype, "compile": settings.compile is not None}
        if name := next((name for name, value in fixed.items() if value), None):
            raise Error(f"the setting {name} cannot change a traced graph; set it when exporting")
    if settings.method and not callable(getattr(model, settings.method, None)):
        hint = suggestion(settings.method, dir(model))
        raise Error(f"the model has no method {quoted(settings.method)}{hint}")
    if settings.dtype and isinstance(model, ExportedModel):
        model.allow_other_dtypes()
        model = model.module
    # A Hugging Face model is loaded in its dtype, and keeps some layers in float32 on purpose.
    is_plain = isinstance(model, torch.nn.Module) and not hugging_face.is_pretrained(model)
    if settings.dtype and is_plain:
        cast_weights(model, settings.dtype)


def compiled(model: Any, method: str | None, options: Mapping[str, Any]) -> Any:
    if isinstance(model, ExportedModel):
        model.module = torch.compile(model.module, **options)
    elif isinstance(model, torch.jit.ScriptModule):
        raise Error("torch.compile cannot see into TorchScript; pack the nn.Module instead")
    elif isinstance(model, torch.nn.Module):
        name = "forward" if method in (None, "generate") else str(method)
        setattr(model, name, torch.compile(getattr(model, name), **options))
    else:
        return torch.compile(model, **options)
    return model


def signature_of(model: Any, method: str | None) -> Signature:
    """A graph's full signature, or for any other model just the names of its parameters."""
    if isinstance(model, GraphModel):
        return model.signature
    if isinstance(model, torch.jit.ScriptModule):
        arguments = getattr(model, method or "forward").schema.arguments[1:]
        return Signature({a.name: Spec(optional=a.has_default_value()) for a in arguments})
    if not isinstance(model, torch.nn.Module):
        return parameters_of(getattr(model, method) if method else model)
    own = parameters_of(getattr(model, method or "forward"))
    if not hugging_face.is_pretrained(model):
        return own
    names = list(parameters_of(model.forward).inputs) if method == "generate" else []
    names += hugging_face.keyword_options(model, method)
    hidden = {name: Spec(optional=True) for name in names if name not in own.inputs}
    return Signature({**own.inputs, **hidden})


def parameters_of(function: Any) -> Signature:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ANYTHING
    inputs = {}
    is_open = False
    for parameter in parameters:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            is_open = True
        else:
            inputs[parameter.name] = Spec(optional=parameter.default is not parameter.empty)
    return Signature(inputs, takes_other_inputs=is_open)


def without_inputs(signature: Signature, names: Container[str]) -> Signature:
    return replace(signature, inputs={n: s for n, s in signature.inputs.items() if n not in names})


def with_numbered_inputs(signature: Signature, count: int) -> Signature:
    """Gives names to those of `count` positional inputs that would go to `*args`."""
    unnamed = numbered_names(count)[len(signature.inputs) :] if signature.takes_other_inputs else []
    extra = dict.fromkeys(unnamed, Spec(optional=True))
    return replace(signature, inputs={**signature.inputs, **extra})
