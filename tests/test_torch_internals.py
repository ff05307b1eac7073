"""Each private name of torch that tensorferry uses still does what the code relies on."""

import ast
import importlib.util
import inspect
import io
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from tensorferry import torch_internals as internals
from tensorferry.files.needs import GUARDS_SINCE, release

aten = torch.ops.aten
SOURCE = Path(internals.__file__)
RUNNING = release(torch.__version__)
since_guards = pytest.mark.skipif(release(GUARDS_SINCE) > RUNNING, reason="an older torch")


class Recording(internals.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


class Halves(nn.Module):
    def forward(self, x):
        return x.double().view(2, -1) + torch.ones(1, device=x.device)


@pytest.fixture(scope="module")
def program():
    shapes = [[torch.export.Dim.DYNAMIC]] if release(GUARDS_SINCE) <= RUNNING else None
    return torch.export.export(Halves(), (torch.ones(8),), dynamic_shapes=shapes, strict=False)


def test_module_tables():
    model = nn.BatchNorm1d(2)
    model.inner = nn.ReLU()
    parameters, buffers, modules = (vars(model)[table] for table in internals.MODULE_TABLES)
    assert parameters["weight"] is model.weight
    assert buffers["running_mean"] is model.running_mean
    assert modules["inner"] is model.inner


def test_state_dict_metadata_and_module_version():
    model = nn.BatchNorm1d(2)
    saved = getattr(model.state_dict(), internals.STATE_DICT_METADATA)
    assert saved[""]["version"] == internals.module_version(model) > 1


def test_dropout_and_batch_norm():
    assert isinstance(nn.AlphaDropout(), internals.DROPOUT_AND_BATCH_NORM)
    assert isinstance(nn.SyncBatchNorm(2), internals.DROPOUT_AND_BATCH_NORM)
    assert not isinstance(nn.InstanceNorm1d(2), internals.DROPOUT_AND_BATCH_NORM)


def test_to_dlpack():
    assert torch.to_dlpack.__name__ == internals.TO_DLPACK


def test_write_count():
    tensor = torch.ones(2)
    before = internals.write_count(tensor)
    tensor[:1].add_(1)
    assert internals.write_count(tensor) > before


def test_is_alias_of():
    tensor = torch.ones(2)
    assert internals.is_alias_of(tensor[1:], tensor)
    assert not internals.is_alias_of(tensor.clone(), tensor)


def test_weights_only_globals():
    allowed = internals.weights_only_globals()
    assert "collections.Counter" in allowed
    assert "argparse.Namespace" not in allowed


@pytest.mark.filterwarnings("ignore:.*quantiz", "ignore:TypedStorage")
def test_rebuild_quantized():
    octets = torch.tensor([0, 3, 5], dtype=torch.uint8)
    scheme = torch.per_tensor_affine, 0.5, 1
    tensor = internals.rebuild_quantized(octets, torch.quint8, 1, (2,), (1,), scheme)
    assert tensor.dequantize().tolist() == [1, 2]


def test_tree_leaves_and_tree_map_only():
    assert internals.tree_leaves([1, {"a": ("b",)}]) == [1, "b"]
    assert internals.tree_map_only(int, str, [1, {"a": 2.0}]) == ["1", {"a": 2.0}]


def test_treespec_loads():
    text = torch.utils._pytree.treespec_dumps(torch.utils._pytree.tree_structure((0, {"a": 0})))
    assert internals.treespec_loads(text).unflatten([1, 2]) == (1, {"a": 2})


def test_higher_order_operator():
    assert isinstance(torch.ops.higher_order.cond, internals.HigherOrderOperator)
    assert not isinstance(aten.add.Tensor, internals.HigherOrderOperator)


def test_unsafe_view():
    assert internals.UNSAFE_VIEW(torch.ones(4), [2, 2]).shape == (2, 2)


def test_schema_of_and_parse_schema():
    schema = internals.schema_of(aten.add_.Tensor)
    assert [argument.name for argument in schema.arguments] == ["self", "other", "alpha"]
    assert schema.is_mutable
    assert internals.parse_schema(str(schema)) == schema
    assert internals.schema_of(len) is None


def test_torch_dispatch_mode_and_unwatched():
    tensor = torch.ones(2)
    with Recording() as mode:
        tensor.sin()
        with internals.unwatched():
            tensor.cos()
    assert mode.seen == [aten.sin.default]


def test_is_composite_and_run_decomposed():
    assert internals.is_composite(aten.matmul.default)
    assert not internals.is_composite(aten.mm.default)
    matrix = torch.ones(2, 2)
    with torch.inference_mode(), Recording() as mode:
        internals.run_decomposed(aten.matmul.default, (matrix, matrix), {})
    assert mode.seen == [aten.mm.default]


def test_script_methods_and_script_attributes():
    scripted = torch.jit.script(nn.Linear(1, 1))
    [forward] = internals.script_methods(scripted)
    assert "aten::linear" in str(forward.inlined_graph)
    assert dict(internals.script_attributes(scripted))["weight"] is scripted.weight
    read, write = internals.script_accessors(scripted)
    write("training", False)
    assert read("training") is scripted.training is False


def test_graphs_compiled():
    before = internals.graphs_compiled()
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert internals.graphs_compiled() == before + 1


def test_is_constraint_violation():
    shapes = [[torch.export.Dim("n"), None], [torch.export.Dim("m"), None]]
    inputs = torch.ones(4, 2), torch.ones(4, 2)
    with pytest.raises(Exception, match="Constraints violated") as caught:
        torch.export.export(nn.Bilinear(2, 2, 1), inputs, dynamic_shapes=shapes, strict=False)
    assert internals.is_constraint_violation(caught.value)
    assert not internals.is_constraint_violation(RuntimeError(str(caught.value)))


@since_guards
def test_export_guards(program):
    written, check = internals.export_guards(program, program.module())
    assert any("%" in guard for guard in written)
    check(torch.ones(6))
    with pytest.raises(AssertionError, match="Guard failed: "):
        check(torch.ones(7))


@since_guards
def test_is_dtype_assertion(program):
    assert sum(map(internals.is_dtype_assertion, program.graph.nodes)) == 1


class Mixed(nn.Module):
    def forward(self, x):
        with torch.autocast("cpu", torch.float16):
            return x @ x


@since_guards
def test_is_autocast_block():
    graph = torch.export.export(Mixed(), (torch.ones(2, 2),)).graph
    [block] = filter(internals.is_autocast_block, graph.nodes)
    assert block.args[:3] == ("cpu", torch.float16, True)
    assert block.args[4].op == "get_attr"


def test_device_readers(program):
    saved = io.BytesIO()
    torch.export.save(program, saved)
    saved.seek(0)
    module, name = internals.device_readers()[0]
    with mock.patch.object(module, name, return_value=torch.device("cpu")) as read:
        torch.export.load(saved)
    assert read.called


@since_guards
def test_load_aot_package():
    """Compiling takes long, so tests/handler/test_aot.py is what loads a real one."""
    with mock.patch("torch._inductor.aoti_load_package", autospec=True) as load:
        assert internals.load_aot_package(io.BytesIO(), -1) is load.return_value


def test_load_aot_library():
    with mock.patch("torch._export.aot_load", autospec=True) as load:
        assert internals.load_aot_library("model.so", "cpu") is load.return_value


@since_guards
def test_export_modules():
    assert all(map(importlib.util.find_spec, internals.EXPORT_MODULES))


def test_modes_are_counted_and_left():
    with torch.device("meta"), Recording() as recording:
        assert internals.modes_entered() == 2
        with internals.outside_modes():
            assert internals.modes_entered() == 0
            assert torch.ones(1).is_cpu
        assert recording.seen == []
        assert torch.ones(1).is_meta


def test_each_name_has_a_test():
    tests = inspect.getsource(sys.modules[__name__])
    defined = re.findall(
        r"(?m)^(?:def |from torch.* as )?([A-Za-z]\w+)(?=[(:]| =|$)", SOURCE.read_text()
    )
    assert "write_count" in defined
    assert [name for name in defined if f"internals.{name}" not in tests] == []


def test_importing_it_imports_no_compiler():
    code = "import sys, tensorferry.torch_internals; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch._dynamo", "torch._inductor"} & set(loaded)


def private_uses(source, members):
    """Private names in imports from torch or after `torch.`, and `members` of any other object."""
    for node in ast.walk(ast.parse(source)):
        paths = []
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = [package + alias.name for alias in node.names]
        elif isinstance(node, ast.Attribute):
            paths = [ast.unparse(node)]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            owner, name = node.args[:2]
            if isinstance(name, ast.Constant):
                paths = [f"{ast.unparse(owner)}.{name.value}"]
        for path in paths:
            owner, _, last = path.rpartition(".")
            is_in_torch = re.match(r"torch(\.\w+)*\._[^_]", path)
            if is_in_torch or (last in members and owner != "self"):
                yield path


def test_no_other_module_uses_a_private_name(program):
    objects = torch.ones(1), torch.jit.script(nn.ReLU()), aten.add.Tensor, program, program.module()
    members = {name for each in objects for name in (*dir(type(each)), *vars(each))}
    members = {name for name in members if re.match("_[^_]", name)}
    for line in ("from torch import _C", "torch.nn._x", "x._version", "getattr(x, '_c')"):
        assert list(private_uses(line, members))

    sources = {path: path.read_text() for path in SOURCE.parent.rglob("*.py") if path != SOURCE}
    found = {
        f"{path.relative_to(SOURCE.parent)}: {use}"
        for path, source in sources.items()
        for use in private_uses(source, members if "import torch" in source else ())
    }
    assert not found, "move these into torch_internals.py"
