"""The owners of an operator's results, from the owners of its arguments.

A rule may overstate what a result depends on, but never understate it. With no rule, every
element of the result depends on all of the arguments.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple, Optional, Union

import torch

from tensorferry.runner.batching.flow.owners import (
    NOBODY,
    along,
    merged,
    overall,
    placed,
    reduced,
    uniform,
)
from tensorferry.runner.dispatch import INDEX_DTYPES, name_of, tensors_in
from tensorferry.torch_internals import tree_leaves, tree_map_only

_MASKS = (torch.bool, torch.uint8)  # dtypes that act as a mask when used as an index


class Operation(NamedTuple):
    """One call of an operator."""

    operator: Any
    arguments: dict[str, Any]  # by name, with defaults, and without `out`
    results: list[torch.Tensor]
    owners: Callable[[torch.Tensor], torch.Tensor]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return tensors_in(self.arguments)

    def is_owned(self, tensor: torch.Tensor | None) -> bool:
        return tensor is not None and bool(self.owners(tensor).any())

    def owners_of_first(self) -> torch.Tensor:
        """The owners of the first argument, for an operator whose other tensors are weights."""
        first, *others = self.tensors
        return merged([self.owners(first), uniform(overall(map(self.owners, others)))])


Rule = Callable[[Operation], Optional[Union[torch.Tensor, list[torch.Tensor]]]]


def owners_of_results(call: Operation) -> list[torch.Tensor]:
    rule = _rule_for(call)
    found = rule(call) if rule else None
    each = found if isinstance(found, list) else [found] * len(call.results)
    return [
        owners
        if owners is not None and _describes(owners, result)
        else uniform(overall(map(call.owners, call.tensors)))
        for owners, result in zip(each, call.results)
    ]


def is_followed_whole(operator: Any, arguments: dict[str, Any]) -> bool:
    """Whether a composite operator is followed as one step, and not through its parts."""
    name = name_of(operator)
    if name == "one_hot":
        return bool(arguments["num_classes"] >= 0)
    return bool(re.fullmatch(f"(bi)?linear|item|is_nonzero|{_ATTENTION}|{_RECURRENT}", name))


def read_by_python(call: Operation) -> list[torch.Tensor]:
    """The arguments whose values the model's code can learn from the result, or from its size."""
    name = name_of(call.operator)
    tags = call.operator.tags
    if name == "index":
        indices = call.arguments["indices"]
        return [index for index in indices if index is not None and index.dtype in _MASKS]
    depends_on_values = (
        torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
    )
    if name == "linalg_check_errors":  # it only raises
        return []
    return call.tensors if (depends_on_values and name != "one_hot") or not call.results else []


def can_fail_on_values(call: Operation) -> bool:
    """Whether some values make the operator raise, such as a bad index or a singular matrix."""
    name = name_of(call.operator)
    indices = (t for t in call.tensors if t.dtype in INDEX_DTYPES)
    if re.fullmatch(_LOOKS_UP, name):
        return any(map(call.is_owned, indices))
    if re.fullmatch("div|floor_divide|remainder|fmod", name):  # integers cannot be divided by 0
        divisor = call.arguments.get("other")
        return (
            torch.is_tensor(divisor) and not divisor.is_floating_point() and call.is_owned(divisor)
        )
    return bool(re.fullmatch(_CHECKS_VALUES, name))


def trend_of(call: Operation, trends: list[int], requests: int) -> int:
    """The `Shadow.trend` of the result, from those of the operator's tensors."""
    name = name_of(call.operator)
    first = call.tensors[0]
    owned = {trend for tensor, trend in zip(call.tensors, trends) if call.is_owned(tensor)}
    if len(owned) != 1:
        return 0
    [trend] = owned
    if name in _FOLDS and len(call.tensors) == len(call.results) == 1:
        present = set(call.owners(first).unique().tolist()) - {NOBODY}  # type: ignore[no-untyped-call]
        takes_all = present == set(range(1, requests + 1))
        is_ordered = first.dtype is torch.bool or name not in ("any", "all")  # any(-1) is true
        return _FOLDS[name] if takes_all or (trend == _FOLDS[name] and is_ordered) else 0
    if name in _COMPARISONS and not any(map(call.is_owned, call.tensors[1:])):
        trend *= _COMPARISONS[name]
        # One request's NaN becomes the batch's maximum, and makes any comparison false.
        return 0 if first.is_floating_point() and trend > 0 else trend
    if all(tensor.dtype is torch.bool for tensor in call.tensors):
        return trend * _LOGIC.get(name.removeprefix("logical_").removeprefix("bitwise_"), 0)
    return 0


def _describes(owners: torch.Tensor, result: torch.Tensor) -> bool:
    sizes = zip(owners.shape, result.shape)
    fits = owners.ndim == result.ndim and all(size in (1, whole) for size, whole in sizes)
    return fits or not owners.ndim


def _rule_for(call: Operation) -> Rule | None:
    if call.operator.namespace not in ("aten", "quantized"):
        return None
    name = name_of(call.operator)
    for pattern, rule in _RULES.items():
        if re.fullmatch(pattern, name):
            return rule
    if torch.Tag.pointwise in call.operator.tags:
        return _elementwise
    has_axis = call.arguments.keys() & {"dim", "dims"} and name != "renorm"
    return _along_axes if has_axis else None


def _elementwise(call: Operation) -> torch.Tensor:
    return merged([uniform(NOBODY, call.results[0].ndim), *map(call.owners, call.tensors)])


def _overwritten(call: Operation) -> torch.Tensor:
    return merged([uniform(NOBODY, call.results[0].ndim), *map(call.owners, call.tensors[1:])])


def _along_axes(call: Operation) -> torch.Tensor | None:
    """Sums, softmax, sort, gather and the like."""
    rank = call.tensors[0].ndim
    named = call.arguments.get("dim", call.arguments.get("dims"))
    axes = [named] if isinstance(named, int) else named or range(rank)
    owned = [tensor for tensor in call.tensors if call.is_owned(tensor)]
    if not rank or any(tensor.ndim != rank for tensor in owned):
        return None
    owners = merged(reduced(call.owners(tensor), axes) for tensor in owned)
    return owners if call.results[0].ndim == rank else owners.squeeze(list(axes))


def _last_axes(call: Operation) -> torch.Tensor:
    count = len(call.arguments.get("normalized_shape", [0]))
    return reduced(call.owners_of_first(), range(-count, 0))


def _spatial(call: Operation) -> torch.Tensor:
    """Pooling and the like. The name gives the number of axes, as in max_pool2d."""
    [count] = re.findall(r"\d", name_of(call.operator))
    return reduced(merged(map(call.owners, call.tensors)), range(-int(count), 0))


def _first_axis(call: Operation) -> torch.Tensor | list[torch.Tensor]:
    """Convolutions and the like, which take each slice along the first axis by itself."""
    if any(call.is_owned(call.arguments.get(name)) for name in ("weight", "bias")):
        return uniform(overall(map(call.owners, call.tensors)))
    vector = merged(along(call.owners(tensor), 0) for tensor in call.tensors)
    return [placed(vector, 0, result.ndim) if result.ndim else vector for result in call.results]


def _batch_norm(call: Operation) -> torch.Tensor:
    owners = call.owners_of_first()
    return placed(along(owners, 1), 1, owners.ndim) if call.arguments.get("training") else owners


def _product(call: Operation) -> torch.Tensor:
    *added, left, right = map(call.owners, call.tensors)
    rows = reduced(left, [-1])
    if right.ndim == 1:
        return merged([rows[..., 0], reduced(right, [0]), *added])
    return merged([rows, reduced(right, [-2]), *added])


def _distances(call: Operation) -> torch.Tensor:
    left, right = (reduced(call.owners(tensor), [-1]) for tensor in call.tensors)
    return merged([left, right.mT])


def _attention(call: Operation) -> list[torch.Tensor]:
    query, key, value, *masks = map(call.owners, call.tensors)
    for_each_query = (reduced(owners, [-1]) for owners in (query, *masks))
    owners = merged([reduced(key, [-2, -1]), reduced(value, [-2, -1]), *for_each_query])
    return [owners if result.ndim == owners.ndim else owners[..., 0] for result in call.results]


def _recurrent(call: Operation) -> list[torch.Tensor] | None:
    if "batch_first" not in call.arguments or any(map(call.is_owned, call.arguments["params"])):
        return None  # a packed sequence has no axis of rows
    axis = 0 if call.arguments["batch_first"] else 1
    states = (along(call.owners(state), 1) for state in tree_leaves(call.arguments["hx"]))
    vector = merged([along(call.owners(call.arguments["input"]), axis), *states])
    return [placed(vector, 1 if number else axis, 3) for number in range(len(call.results))]


def _fused_cell(call: Operation) -> torch.Tensor:
    """What LSTMCell and GRUCell call on a GPU. Each row of the gates gives a row of the state."""
    return merged(reduced(call.owners(tensor), [-1]) for tensor in call.tensors)


def _moved(call: Operation) -> Any:
    """An operator that only copies elements does the same to their owners."""
    arguments = tree_map_only(
        torch.Tensor, lambda t: call.owners(t).expand(t.shape), call.arguments
    )
    if "value" in arguments:  # what to pad with
        arguments["value"] = NOBODY
    name = call.operator.overloadpacket.__name__.lstrip("_")
    return getattr(torch.ops.aten, name)(*arguments.values())


def _looked_up(call: Operation) -> torch.Tensor | None:
    """An index that comes from a request could point anywhere along its axis."""
    table = call.tensors[0]
    indices = call.arguments.get("indices")
    if not isinstance(indices, (list, tuple)):
        indices = [None] * (call.arguments.get("dim", 0) % max(table.ndim, 1)) + [call.tensors[1]]
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    owned = [axis for axis, index in given.items() if call.is_owned(index)]
    if not table.ndim or (owned and any(index.dtype in _MASKS for index in given.values())):
        return None
    on_host = [index if index is None else index.cpu() for index in indices]
    found: torch.Tensor = torch.ops.aten.index(
        reduced(call.owners(table), owned).expand(table.shape), on_host
    )
    if not owned:
        return found
    index_owners = merged(map(call.owners, given.values()))
    # As in NumPy, the indexed axes move to the front unless they are adjacent.
    before = min(given) if max(given) - min(given) < len(given) else 0
    after = found.ndim - before - index_owners.ndim
    return merged([found, index_owners.reshape([1] * before + [*index_owners.shape] + [1] * after)])


def _assigned(call: Operation) -> torch.Tensor | None:
    """`x[indices] = values`"""
    target, indices, values = (call.arguments[name] for name in ("self", "indices", "values"))
    if call.arguments["accumulate"]:
        return None
    if not any(map(call.is_owned, indices)):
        whole = call.owners(target).expand(target.shape).clone()
        on_host = [index if index is None else index.cpu() for index in indices]
        torch.ops.aten.index_put_(whole, on_host, call.owners(values))
        return whole
    if len(indices) == target.ndim and all(
        i is not None and i.dtype not in _MASKS for i in indices
    ):
        return _assigned_by_position(call, target, indices, values)
    *skipped, mask = indices
    if any(index is not None for index in skipped) or mask.dtype not in _MASKS:
        return None
    owners = call.owners(mask)
    shape = [1] * len(skipped) + [*owners.shape] + [1] * (target.ndim - len(skipped) - mask.ndim)
    if values.ndim > target.ndim - mask.ndim and values.numel() != 1:
        return None  # which value goes where depends on the whole mask
    written = uniform(overall([call.owners(values)]))
    return merged([call.owners(target), owners.reshape(shape), written])


def _assigned_by_position(
    call: Operation, target: torch.Tensor, indices: list[torch.Tensor], values: torch.Tensor
) -> torch.Tensor | None:
    """As in `mask[arange(rows), lengths] = 1`, where a request's index could point anywhere."""
    owned = list(map(call.is_owned, indices))
    places = tuple(index.cpu() * (not is_owned) for index, is_owned in zip(indices, owned))
    sizes = [1 if is_owned else size for size, is_owned in zip(target.shape, owned)]
    marks = uniform(NOBODY, target.ndim).repeat(sizes)
    marks[places] = written = merged(map(call.owners, [*indices, values]))
    # If two requests write to the same element, `marks` shows only the last, so give up.
    return merged([call.owners(target), marks]) if (marks[places] == written).all() else None


def _matrices(call: Operation) -> torch.Tensor | list[torch.Tensor] | None:
    """Linear algebra on a stack of matrices."""
    rank = call.tensors[0].ndim
    is_stack = rank > 2 and all(tensor.ndim == rank for tensor in call.tensors)
    return _first_axis(call) if is_stack else None


def _searched(call: Operation) -> torch.Tensor:
    sequence, *others = map(call.owners, call.tensors)
    return merged([reduced(sequence, [-1]), *others[:1], uniform(overall(others[1:]))])


def _bilinear(call: Operation) -> torch.Tensor:
    left, right, *weights = map(call.owners, call.tensors)
    return merged([reduced(left, [-1]), reduced(right, [-1]), uniform(overall(weights))])


def _loss(call: Operation) -> torch.Tensor | list[torch.Tensor] | None:
    if call.arguments["reduction"]:
        return None
    if name_of(call.operator).startswith("nll"):
        return _first_axis(call) if call.tensors[0].ndim > 1 else None
    return _elementwise(call)


_LOOKS_UP = r"embedding\w*|index\w*|gather|scatter\w*|one_hot|take|put|(nll|multi\w*)_\w*loss\w*"
_CHECKS_VALUES = r"linalg_\w+|cholesky\w*|multinomial|bernoulli|normal|poisson|binary_cross_entropy"
_FOLDS = {"any": 1, "max": 1, "amax": 1, "all": -1, "min": -1, "amin": -1}
_COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
_LOGIC = {"and": 1, "or": 1, "not": -1}
_ATTENTION = r"scaled_dot_product_(\w+_)?attention(_for_cpu)?"
_RECURRENT = "lstm|gru|rnn_tanh|rnn_relu"
_RULES: dict[str, Rule] = {
    r"\w+_like|new_\w+": lambda call: uniform(NOBODY),
    "copy|fill|zero": _overwritten,
    # Those that lack the tag `pointwise` in some version of torch.
    r"to_copy|clone|where|masked_fill|tri[lu]|dropout|complex|polar|floor_divide|rsub|threshold"
    r"|(add|mul)(_relu|_scalar)?|[cg]?elu|silu|mish|relu6|leaky_relu|prelu_kernel|rrelu_with_noise"
    r"|hard(tanh|swish|sigmoid|shrink)|soft(plus|shrink)|log_sigmoid_forward|[il]?(and|or|xor)"
    r"|i?[lr]shift|quantize_per_tensor|dequantize|fake_quantize_per_tensor\w+": _elementwise,
    "bucketize|isin": Operation.owners_of_first,
    "one_hot": lambda call: call.owners_of_first()[..., None],
    "linear(_relu)?|layer_norm|rms_norm": _last_axes,
    r"(\w+pool|upsample_\w+|reflection_pad|replication_pad)\dd(_with_indices|_aa)?": _spatial,
    r"convolution((_add)?_relu)?|conv(_transpose)?\dd(_relu)?|group_norm|im2col|col2im"
    r"|(pixel|channel)_(un)?shuffle|grid_sampler\w*|affine_grid_generator"
    r"|transformer_encoder_layer_fwd|multi_head_attention": _first_axis,
    r"batch_norm(_legit(_no_training)?|_no_update)?": _batch_norm,
    "(add)?m[mv]|bmm|baddbmm": _product,
    "bilinear": _bilinear,
    "searchsorted": _searched,
    "linalg_(inv_ex|det|slogdet|svd|eigh|cholesky_ex|solve_ex|qr)": _matrices,
    "(mse|huber|smooth_l1)_loss|nll_loss(2d)?_forward": _loss,
    "cdist_forward|euclidean_dist": _distances,
    _ATTENTION: _attention,
    _RECURRENT: _recurrent,
    "thnn_fused_(lstm|gru)_cell": _fused_cell,
    "cat|stack|repeat|constant_pad_nd|diag_embed|(slice|select|diagonal)_scatter": _moved,
    "index|index_select|embedding": _looked_up,
    "index_put(_impl)?": _assigned,
}
