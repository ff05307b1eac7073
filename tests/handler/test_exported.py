"""A traced program either answers as its module does, or refuses."""

import itertools

import pytest
import torch
import yaml
from torch import nn
from torch.export import Dim

from benchmarks.loader import Worker
from tensorferry import Error, InvalidInput, Spec, encode
from tensorferry.archive.export import export_module
from tensorferry.runner.loading.versions import KEEPS_GUARDS
from tensorferry.runner.settings import Settings
from tensorferry.wire.signature import signature_from_plain, spec_of, specs_to_plain
from tests.compat import needs_torch
from tests.handler.asking import ask
from tests.paths import TENSOR_HANDLER

TIMED = {"x": Spec(torch.float32, ("batch", "time"))}
TEN = torch.arange(10.0)[None]


def module_of(function):
    return type("Module", (nn.Module,), {"forward": staticmethod(function)})()


def framed(x):
    if x.shape[1] % 4:
        x = nn.functional.pad(x, (0, 4 - x.shape[1] % 4))
    return nn.functional.avg_pool1d(x, 4)


@pytest.fixture
def exported(tmp_path):
    """Exports as pack does, and loads the result."""

    def load(module, *examples, inputs=None, **settings):
        specs = export_module(module, examples, Settings(inputs), tmp_path / "m.pt2")
        config = {"tensorferry": {"inputs": specs_to_plain(specs), **settings}}
        (tmp_path / "c.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        (tmp_path / "example-1.safetensors").write_bytes(encode(examples[0]))
        return Worker(
            tmp_path, TENSOR_HANDLER, None, 1, serializedFile="m.pt2", configFile="c.yaml"
        )

    return load


def shown(worker):
    return str(signature_from_plain(ask(worker, None, ask="signature")[0]))


def assert_guarded(worker):
    answer, error = ask(worker, TEN[:, :8], TEN)
    torch.testing.assert_close(answer, framed(TEN[:, :8]))
    assert isinstance(error, InvalidInput)
    assert "x.shape[1] % 4 == 0, got float32 [1, 10]. Pad or resize" in str(error)
    repeat = " and (-4 + x.shape[1]) % 4 == 0"  # torch 2.9 states the guard twice
    notes = [note.removesuffix(repeat) for note in worker.runner.notes]
    assert "the export takes only sizes for which x.shape[1] % 4 == 0" in notes


@pytest.mark.parametrize("compiling", [False, {"backend": "eager"}])
def test_a_size_off_the_traced_path_is_refused(exported, compiling):
    assert_guarded(exported(module_of(framed), torch.ones(1, 16), inputs=TIMED, compile=compiling))


@needs_torch("2.9", "guards in a program")
@pytest.mark.parametrize("keeps_example", [True, False])
def test_a_users_own_program_is_guarded(tmp_path, keeps_example):
    free = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]
    program = torch.export.export(module_of(framed), (torch.ones(2, 16),), dynamic_shapes=free)
    if not keeps_example:
        program.example_inputs = None
    torch.export.save(program, tmp_path / "m.pt2")
    assert_guarded(Worker(tmp_path, TENSOR_HANDLER, serializedFile="m.pt2"))


def test_a_users_own_program_with_named_dimensions_is_guarded(tmp_path):
    free = [{0: Dim("batch"), 1: 4 * Dim("frames", max=100)}]
    program = torch.export.export(
        module_of(framed), (torch.ones(2, 16),), dynamic_shapes=free, strict=False
    )
    torch.export.save(program, tmp_path / "m.pt2")
    answer, error = ask(
        Worker(tmp_path, TENSOR_HANDLER, serializedFile="m.pt2"), {"x": TEN[:, :8]}, TEN
    )
    torch.testing.assert_close(answer, framed(TEN[:, :8]))
    assert isinstance(error, InvalidInput)


def test_a_guard_that_is_no_range_or_multiple_is_kept_or_the_export_refused(exported):
    module, x = module_of(lambda x: x if x.shape[1] % 7 else -x), torch.ones(1, 16)
    if KEEPS_GUARDS:
        assert isinstance(ask(exported(module, x, inputs=TIMED), x[:, :14])[0], InvalidInput)
    else:
        with pytest.raises(Error, match=r"class and weights.*cannot keep.*torch 2\.9"):
            exported(module, x, inputs=TIMED)


def squeezing(x):
    features = x.mean(2, keepdim=True).squeeze()
    return features[None] if features.dim() == 1 else features


CALLS = itertools.count()
UNTRUE = {
    "one row": (lambda x: x if len(x) == 1 else x - x.mean(0), torch.zeros(1, 4), None),
    "one row, unseen": (lambda x: x if x.shape[0] == 1 else x - x.mean(0), torch.zeros(2, 4), None),
    "squeeze": (squeezing, torch.ones(1, 3, 4), None),
    "one step": (lambda x: x if x.shape[1] == 1 else x.softmax(1), torch.zeros(1, 4), TIMED),
    "python state": (lambda x: x + next(CALLS), torch.zeros(1, 4), None),
}


@pytest.mark.parametrize("name", UNTRUE)
def test_an_export_that_differs_from_its_module_is_refused(exported, name):
    function, example, inputs = UNTRUE[name]
    with pytest.raises(Error, match=r"class and weights instead.*fixed sizes"):
        exported(module_of(function), example, inputs=inputs)


def test_fixed_sizes_are_a_way_out(exported):
    x = torch.rand(1, 3, 4)
    worker = exported(module_of(squeezing), x, inputs={"x": spec_of(x)})
    torch.testing.assert_close(ask(worker, x), [squeezing(x)])


def test_a_module_may_be_random_or_keep_state(exported):
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            return x + torch.randn_like(x) + self.calls.add_(1)

    first, second = ask(exported(Noisy(), TEN, state="shared"), TEN, TEN)
    assert not torch.equal(first, second)


def test_axes_in_which_examples_differ_are_free(exported):
    model, x = nn.Conv2d(3, 2, 3), torch.rand(2, 3, 9, 12)
    worker = exported(model, torch.ones(1, 3, 8, 8), torch.ones(1, 3, 16, 16))
    assert "float32 [batch, 3, *, *]" in shown(worker)
    torch.testing.assert_close(ask(worker, x), [model(x)])


def test_axes_that_differ_together_share_a_name(exported):
    examples = [(torch.ones(1, n), torch.ones(1, n)) for n in (4, 6)]
    worker = exported(module_of(lambda ids, mask: ids * mask), *examples)
    assert "mask    float32 [batch, dim1]" in shown(worker)


def test_an_example_that_the_export_cannot_take_is_named(exported):
    with pytest.raises(Error, match=r"example 2 does not fit.*inputs=.*% 4 == 0"):
        exported(module_of(framed), torch.ones(1, 16), TEN)


def test_values_that_tracing_froze_are_shown_and_checked(exported):
    def model(x, temperature, mask):
        return x / temperature if mask is None else x * mask

    request = {"x": TEN, "temperature": 0.5, "mask": None}
    worker = exported(module_of(model), request)
    assert "temperature  always 0.5" in shown(worker)
    same, *errors = ask(worker, request, request | {"temperature": 2}, request | {"mask": TEN})
    torch.testing.assert_close(same, TEN * 2)
    assert [type(error) for error in errors] == [InvalidInput] * 2
    assert 'input "temperature": the model was traced or compiled with the value 0.5' in str(errors)


def test_a_float64_example_gets_the_numpy_hint(exported):
    with pytest.raises(Error, match="NumPy makes float64"):
        exported(nn.Linear(10, 2), TEN.double())


def test_a_fixed_keyword_takes_the_place_of_no_positional_input(tmp_path):
    module, settings = module_of(lambda *xs, scale: sum(xs) * scale), Settings(kwargs={"scale": 2})
    specs = export_module(module, [(TEN, TEN)], settings, tmp_path / "m.pt2")
    assert list(specs) == ["input0", "input1"]
    program = torch.export.load(tmp_path / "m.pt2").module()
    torch.testing.assert_close(program(input0=TEN, input1=TEN + 1), 4 * TEN + 2)
