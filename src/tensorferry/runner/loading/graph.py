"""Code shared by the formats that hold a traced graph: torch.export, AOTInductor and ONNX."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorferry.runner.checks import check
from tensorferry.wire.signature import BATCH, Signature, Spec, bind, items_of


class GraphModel:
    """A model with a known signature, against which each call is checked."""

    signature: Signature
    examples: Sequence[Any] = ()  # that came with the graph

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = bind(self.signature, args, kwargs)
        check(self.signature, inputs)
        return self.run(inputs)

    def run(self, inputs: Mapping[str, Any]) -> Any:
        raise NotImplementedError


class FrozenCall:
    """Calls a graph as it was exported: torch.export fixes which inputs are positional."""

    def __init__(self, structure: Any, positional_names: Iterable[str]) -> None:
        self._structure = structure
        args, kwargs = structure.unflatten(range(structure.num_leaves))
        self._keywords = list(kwargs)
        self._positional = [n for n in positional_names if n not in kwargs][: len(args)]
        if len(self._positional) < len(args):
            self._positional = numbered_names(len(args))

    def specs(self, leaves: Iterable[Spec]) -> dict[str, Spec]:
        args, kwargs = self._structure.unflatten(list(leaves))
        named = dict(zip(self._positional, args)) | dict(kwargs)
        return {name: _spec_of(tree) for name, tree in named.items()}

    def leaves(self, inputs: Mapping[str, Any]) -> list[Any]:
        """Flatten the inputs in the graph's order, whatever the order of keys in nested dicts."""
        args = tuple(inputs[name] for name in self._positional)
        kwargs = {name: inputs[name] for name in self._keywords}
        return list(self._structure.flatten_up_to((args, kwargs)))

    def invoke(self, graph: Any, leaves: Sequence[Any]) -> Any:
        args, kwargs = self._structure.unflatten(leaves)
        return graph(*args, **kwargs)


def numbered_names(count: int) -> list[str]:
    return ["input"] if count == 1 else [f"input{number}" for number in range(count)]


def axis_name(names: dict[Any, str], symbol: object, axis: int) -> str:
    """A readable name for a compiler's symbol, remembered in `names`."""
    if symbol not in names:
        name = BATCH if axis == 0 else f"dim{axis}"
        names[symbol] = f"{name}_{len(names)}" if name in names.values() else name
    return names[symbol]


def _spec_of(tree: Any) -> Spec:
    if isinstance(tree, Spec):
        return tree
    kind = next((kind for kind in (dict, list, tuple) if isinstance(tree, kind)), None)
    if kind is None:
        return Spec()
    return Spec(kind, parts={key: _spec_of(item) for key, item in items_of(tree).items()})
