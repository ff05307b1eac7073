"""State that the setting `state` declares: an output of one call is an input of the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from tensorferry.errors import Error, InferenceError, InvalidInput, listed, quoted, suggestion
from tensorferry.runner import outputs
from tensorferry.runner.checks import check
from tensorferry.runner.intake import Intake, as_one_input
from tensorferry.runner.request import Request
from tensorferry.runner.sessions.frozen import CannotCarry, Codec, Node
from tensorferry.wire.signature import as_arguments, bind
from tensorferry.wire.tensors import map_tensors

_HOST = torch.device("cpu")


class Declared:
    """`links` has the output for each input, and `example` the first example's inputs by name."""

    def __init__(
        self, links: Mapping[str, str], intake: Intake, example: Mapping[str, Any]
    ) -> None:
        for name in links:
            if name not in example:
                raise Error(
                    f'setting "state": a session starts from the first example, which gives no '
                    f"{quoted(name)}{suggestion(name, example)}; it gives {listed(example)}"
                )
        others = {name: s for name, s in intake.signature.inputs.items() if name not in links}
        self.links = links
        self.signature = replace(intake.signature, inputs=others)
        self._named_only = replace(self.signature, takes_other_inputs=False)
        self._intake = intake
        self._codec = Codec(_HOST)
        self._dtypes = [getattr(example[name], "dtype", None) for name in links]
        self.first = self._codec.freeze(example[name] for name in links)

    def add_inputs(self, request: Request, values: Sequence[Any]) -> None:
        """The runner then checks them with the request's other inputs."""
        args, kwargs = as_arguments(as_one_input(request.value, self.signature))
        if given := [name for name in self.links if name in kwargs]:
            raise InvalidInput(f"the session supplies the input {listed(given)}; leave it out")
        inputs = bind(self._named_only, args, kwargs)
        if inputs.keys() != self.signature.inputs.keys():
            check(self.signature, inputs)  # so that an error lists only the caller's inputs
        inputs.update(zip(self.links, values))
        request.value = self._intake.value_of(inputs)
        if request.form is not None and all(type(value) is torch.Tensor for value in values):
            request.form = request.form, *((value.dtype, value.shape) for value in values)
        else:
            request.form = None

    def next_in(self, reply: Any, *, may_lack: bool) -> list[Node] | None:
        """A copy of the outputs that feed back. None if a stream's value has none."""
        try:
            values = [_output(reply, name) for name in self.links.values()]
        except InvalidInput as error:
            if may_lack:
                return None
            raise InferenceError(f'setting "state": {error}') from None
        try:
            return self._codec.freeze(map(_as_input, values, self._dtypes))
        except CannotCarry as what:
            raise InferenceError(f'setting "state": {what} cannot be an input') from None

    def thaw(self, nodes: Sequence[Node]) -> list[Any]:
        if len(nodes) != len(self.links):
            raise ValueError(f"expected {len(self.links)} values, got {len(nodes)}")
        return self._codec.thaw(nodes)


def _output(reply: Any, name: str) -> Any:
    """The usual cases first, as finding a nested output by its name takes a while."""
    if type(reply) is dict and name in reply:
        return reply[name]
    if type(reply) is tuple and name.isdecimal() and int(name) < len(reply):
        return reply[int(name)]
    return outputs.sendable(reply, [name])[name]


def _as_input(value: Any, dtype: torch.dtype | None) -> Any:
    """On the host, and in the example's precision, which the setting `dtype` may have changed."""
    if type(value) is not torch.Tensor:
        return map_tensors(outputs.plain(value), torch.Tensor.cpu)
    if dtype is not None and value.dtype != dtype and value.is_floating_point():
        value = value.to(dtype) if dtype.is_floating_point else value
    return value if value.is_cpu else value.cpu()
