"""The private names of torch that tensorferry depends on. No other module uses one.

Any release of torch may change them. tests/test_torch_internals.py has a test for each, which names
the one that broke. Importing this module imports torch, but none of its compilers.
"""

from __future__ import annotations

import contextlib
import importlib
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import torch
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import treespec_loads as treespec_loads

_C: Any = torch._C

# What torch imports to load a .pt2, which takes a worker over a second and 100 MiB.
EXPORT_MODULES = (
    "torch._export.serde.serialize",
    "torch._inductor.sizevars",
    "torch.export._trace",
    "torch.export._unlift",
    "torch.export.pt2_archive._package",
)

# Tensors and modules

MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # the dicts in a module's `__dict__`
STATE_DICT_METADATA = "_metadata"  # the attribute that holds each module's version
DROPOUT_AND_BATCH_NORM = (
    torch.nn.modules.dropout._DropoutNd,
    torch.nn.modules.batchnorm._BatchNorm,
)
TO_DLPACK = "_to_dlpack"  # the name under which a profiler sees torch.to_dlpack

write_count: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
is_alias_of: Callable[[torch.Tensor, torch.Tensor], bool] = _C._is_alias_of


def module_version(module: torch.nn.Module) -> int:
    """The version of the keys in the module's state dict."""
    return module._version


# Checkpoints


def weights_only_globals() -> set[str]:
    """The import paths of what `torch.load(weights_only=True)` lets a pickle call."""
    from torch._weights_only_unpickler import _get_allowed_globals

    return set(_get_allowed_globals())


def rebuild_quantized(octets: torch.Tensor, dtype: torch.dtype, *layout: Any) -> Any:
    """A quantized tensor, from its storage's bytes and its offset, shape, strides and scheme."""
    stored = octets.clone().untyped_storage()
    storage = torch.storage.TypedStorage(wrap_storage=stored, dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]
    rebuild: Any = torch._utils._rebuild_qtensor
    return rebuild(storage, *layout, False, OrderedDict())


# Operators

UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd


def schema_of(target: Any) -> Any:
    """An operator's schema. None for any other target of a graph's node."""
    return getattr(target, "_schema", None)


def parse_schema(text: str) -> Any:
    return _C.parse_schema(text)


def is_composite(overload: Any) -> bool:
    """Whether torch implements the operator by calling other operators."""
    name = overload.name()
    if not _C._dispatch_has_kernel(name):
        return False
    return bool(_C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE))


def run_decomposed(overload: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a composite operator's implementation, so that a dispatch mode sees its parts."""
    return overload._op_dk(_COMPOSITE, *args, **kwargs)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Hide the block from function modes and dispatch modes."""
    with _C.DisableTorchFunction(), torch.inference_mode(), _C._DisableTorchDispatch():
        yield


def modes_entered() -> int:
    """The number of function modes and dispatch modes that this thread is in."""
    return int(_C._len_torch_function_stack() + _C._len_torch_dispatch_stack())


@contextlib.contextmanager
def outside_modes() -> Iterator[None]:
    """Leave those modes for the block. Unlike in `unwatched`, it can enter modes of its own."""
    with contextlib.ExitStack() as left:
        while _C._len_torch_function_stack():
            left.enter_context(torch.overrides._pop_mode_temporarily())
        left.enter_context(torch.utils._python_dispatch._disable_current_modes())
        yield


# TorchScript


def script_methods(module: Any) -> list[Any]:
    """A scripted module's own methods, without those of its children."""
    return [module._c._get_method(name) for name in module._c._method_names()]


def script_attributes(module: Any) -> list[tuple[str, Any]]:
    """A scripted module's own attributes, which are not in its `__dict__`."""
    return list(_C._jit_debug_module_iterators(module._c)["named_attributes"])


def script_accessors(module: Any) -> tuple[Any, Any]:
    """A scripted module's own getattr and setattr, which are far faster than Python's."""
    return module._c.getattr, module._c.setattr


# torch.compile and torch.export


def graphs_compiled() -> int:
    """The number of graphs that torch.compile has compiled in this process."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo.counters["stats"]["unique_graphs"] if dynamo else 0


def is_constraint_violation(error: Exception) -> bool:
    """Whether an export failed because the model limits a size that was declared free."""
    from torch._dynamo.exc import UserError, UserErrorType

    return isinstance(error, UserError) and error.error_type is UserErrorType.CONSTRAINT_VIOLATION


def export_guards(program: Any, module: Any) -> tuple[list[str], Callable[..., None] | None]:
    """A program's guards as source, and the function of its `module()` that checks them."""
    return program._guards_code, getattr(module, "_guards_fn", None)


def is_dtype_assertion(node: torch.fx.Node) -> bool:
    """Whether an exported node checks that a tensor has the dtype that it was traced with."""
    return "_assert_tensor_metadata" in str(node.target)


def is_autocast_block(node: torch.fx.Node) -> bool:
    """Its arguments are those of `torch.autocast`, then a nested graph and that graph's inputs."""
    is_nesting = isinstance(node.target, HigherOrderOperator)
    return is_nesting and str(node.target) == "wrap_with_autocast"


def device_readers() -> list[tuple[Any, str]]:
    """The module and name of each function with which `torch.export.load` reads a device."""
    modules = []
    for name in ("torch._export.serde.serialize", "torch.export.pt2_archive._package"):
        with contextlib.suppress(ImportError):  # older versions have only the first
            modules.append(importlib.import_module(name))
    name = "deserialize_device"
    return [(module, name) for module in modules if hasattr(module, name)]


def load_aot_package(file: BinaryIO, device_index: int) -> Any:
    return torch._inductor.aoti_load_package(file, device_index=device_index)


def load_aot_library(path: str, device: str) -> Any:
    """Load a bare .so file, as AOTInductor made before it had packages."""
    return torch._export.aot_load(path, device)
