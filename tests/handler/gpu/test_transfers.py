import shutil

import pytest
import torch

from benchmarks.loader import Worker
from demo.pose import network
from tensorferry import InferenceError, decode, encode
from tests.handler.asking import ask
from tests.handler.gpu.marks import NEEDS_GPU
from tests.paths import PROBE, TENSOR_HANDLER
from tests.values import ALL_DTYPES, assert_same, noise

pytestmark = NEEDS_GPU


@pytest.fixture
def probe(tmp_path):
    return Worker(tmp_path, PROBE, gpu_id=0)


def test_inputs_reach_the_assigned_device(probe):
    assert ask(probe, ("status", torch.ones(1)))[0]["device"] == "cuda:0"


def test_a_model_gives_its_in_process_result(tmp_path, pose_file):
    shutil.copy(pose_file, tmp_path)
    worker = Worker(tmp_path, TENSOR_HANDLER, gpu_id=0, serializedFile="pose.pt")
    image = torch.rand(1, 3, 320, 256)
    torch.testing.assert_close(ask(worker, image)[0], network().cuda()(image.cuda()).cpu())


def test_loading_leaves_matmuls_at_full_precision(probe):
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_dtype_goes_there_and_back(probe, dtype):
    value = [noise(dtype, 5, 7), noise(dtype), noise(dtype, 0, 2)]
    assert_same(ask(probe, ("echo", value)), [value])
    assert_same(decode(encode(value[0].cuda().T)), value[0].T)


def test_lazy_views_are_resolved(subclass):
    worker = subclass("def forward(self, z): return z.conj(), z.conj().imag", gpu_id=0)
    z = torch.randn(1000, 100, dtype=torch.complex64)
    assert_same(ask(worker, z), [(z.conj(), z.conj().imag)])


def test_replies_wait_for_slow_kernels_and_do_not_cross(subclass):
    worker = subclass("def forward(self, x): torch.cuda._sleep(10**8); return x + 1", gpu_id=0)
    for _ in range(3):
        inputs = [torch.rand(2**20) for _ in range(4)]
        assert_same(ask(worker, *inputs), [x + 1 for x in inputs])


def test_a_reused_output_does_not_cross_answers(probe):
    assert [r[0].item() for r in ask(probe, ("scratch", 1), ("scratch", 2))] == [1, 2]


def test_a_batch_synchronises_once(probe, monkeypatch):
    requests = [("echo", [torch.rand(1000), torch.rand(10)]) for _ in range(4)]
    waits = []
    synchronize = torch.cuda.synchronize

    def counted(device):
        waits.append(device)
        torch.cuda.set_sync_debug_mode("default")
        synchronize(device)

    monkeypatch.setattr(torch.cuda, "synchronize", counted)
    torch.cuda.set_sync_debug_mode("error")  # any blocking copy now raises
    try:
        replies = ask(probe, *requests)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(replies, [value for _, value in requests])
    assert len(waits) == 1


def test_pinned_buffers_are_reused(probe):
    def allocations_after(batches):
        for _ in range(batches):
            ask(probe, ("echo", torch.rand(2**20)))
        return torch.cuda.host_memory_stats()["num_host_alloc"]

    warm = allocations_after(10)
    assert 0 < warm <= allocations_after(100) <= warm + 1


def test_out_of_memory_fails_one_request_and_frees_its_tensors(probe):
    x = torch.rand(2**20)
    before = torch.cuda.memory_allocated()
    first, error, last = ask(probe, ("echo", x), ("allocate", 2**42), ("echo", x))
    assert isinstance(error, InferenceError)
    assert "out of memory" in str(error)
    assert_same([first, last, *ask(probe, ("echo", x))], [x] * 3)
    assert torch.cuda.memory_allocated() == before
