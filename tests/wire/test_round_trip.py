import collections
import enum
import gc
import struct
import subprocess
import sys
import tracemalloc
import warnings
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given

from tensorferry import EncodeError, decode, encode
from tensorferry.wire.decoder import read_parts
from tensorferry.wire.encoder import Message
from tests.values import ALL_DTYPES, assert_same, noise, values

pytestmark = pytest.mark.filterwarnings("error")


@given(values)
def test_what_goes_in_comes_out(value):
    message = encode(value)
    assert_same(decode(message), value)
    assert_same(decode(message, copy=False), value)


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_dtype_in_every_view(dtype):
    base = noise(dtype, 2, 3, 4, 5)
    views = [
        base,
        base.transpose(1, 3),
        base[1, :, ::2],
        base[0, 0, 0, 0],
        base[0, 0, :1, 3],
        base[:0],
        base[:, :1].expand(2, 7, 4, 5),
        base.contiguous(memory_format=torch.channels_last),
        noise(dtype, 130, 70).T,
    ]
    for view in views:
        assert_same(decode(encode(view)), view)


def test_lazy_views_are_resolved():
    z = torch.tensor([1 + 2j, 3 - 4j])
    assert decode(encode(z.conj())).tolist() == [1 - 2j, 3 + 4j]
    assert decode(encode(z.conj().imag)).tolist() == [-2, 4]
    assert decode(encode(z[:1].conj().imag)).tolist() == [-2]


def test_gradients_stay_behind():
    weight = torch.nn.Parameter(torch.ones(2))
    for tensor in decode(encode([weight, weight * 1])):
        assert_same(tensor, torch.ones(2))
        assert not tensor.requires_grad


def test_a_view_sends_only_its_own_elements():
    rows = torch.arange(100_000, dtype=torch.int32).reshape(1000, 100)
    message = encode(rows[7])
    assert message.endswith(rows[7].numpy().tobytes())
    assert len(message) <= 400 + 256


def test_encoding_leaves_the_tensor_resizable():
    tensor = torch.ones(2)
    encode(tensor)
    assert tensor.resize_(1000).shape == (1000,)


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "u4", "i8", "f2", "f4", "f8", "c8"])
def test_numpy_arrays_arrive_as_tensors(dtype):
    base = np.arange(24).reshape(2, 3, 4).astype(dtype)
    frozen = base.copy()
    frozen.flags.writeable = False
    swapped = base.astype(base.dtype.newbyteorder(">"))
    arrays = [base, frozen, swapped, np.asfortranarray(base), base[::-1, :, ::-2], base[:0]]
    for array in [
        *arrays,
        np.broadcast_to(base[0, 0], (5, 4)),
        base[1, 1, 1],
        swapped[1, 1, 1, ...],
    ]:
        expected = torch.tensor(array.tolist(), dtype=torch.from_numpy(base).dtype)
        assert_same(decode(encode(array)), expected.reshape(array.shape))


def test_scalars_keep_every_bit():
    payload_nan = struct.unpack(">d", bytes.fromhex("fff8000000000123"))[0]
    value = [payload_nan, -0.0, 1.0, 1, True, 2**53 + 1, -(10**5000), "\ud83d\ude00", "é" * 5000]
    assert_same(decode(encode(value)), value)


def test_text_larger_than_the_header_limit():
    assert decode(encode("x" * 2**25)) == "x" * 2**25


def test_subclasses_arrive_as_their_plain_kind():
    pair = collections.namedtuple("Pair", "a b")(1, enum.IntEnum("Side", "LEFT").LEFT)
    value = collections.UserDict({np.int64(3): pair, "raw": bytearray(b"x")})
    assert_same(decode(encode(value)), {3: (1, 1), "raw": b"x"})


def test_any_nonzero_byte_is_true():
    mask = np.array([0, 255, 1], np.uint8).view(bool)
    for copy in (True, False):
        assert decode(encode(mask), copy=copy).view(torch.uint8).tolist() == [0, 1, 1]


def test_decoded_tensors_belong_to_the_caller():
    message = encode({"a": torch.zeros(3, dtype=torch.int8), "b": torch.zeros(3)})
    before = bytearray(message)
    for tensor in decode(message).values():
        tensor += 1
        assert tensor.data_ptr() % 64 == 0
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
    assert message == before


def test_decoding_ignores_the_default_device():
    message = encode([torch.ones(2), torch.ones(0)])
    with torch.device("meta"):
        assert all(tensor.is_cpu for tensor in decode(message))


def test_a_borrowed_tensor_shares_and_pins_its_buffer():
    buffer = bytearray(encode(torch.zeros(4, dtype=torch.uint8)))
    tensor = decode(buffer, copy=False)
    buffer[-1] = 9
    assert tensor.tolist() == [0, 0, 0, 9]
    with pytest.raises(BufferError):
        buffer.clear()


def test_borrowing_from_bytes_copies_nothing_and_keeps_them_alive():
    message = encode(torch.arange(100_000))
    end = np.frombuffer(message, np.uint8).ctypes.data + len(message)
    tensor = decode(message, copy=False)
    del message
    gc.collect()
    assert tensor.data_ptr() + tensor.nbytes == end
    assert torch.equal(tensor, torch.arange(100_000))


@pytest.mark.parametrize("shift", range(8))
def test_borrowed_tensors_are_aligned_wherever_the_message_lies(shift):
    value = [noise(dtype, 3) for dtype in ALL_DTYPES]
    decoded = decode(memoryview(bytearray(shift) + encode(value))[shift:], copy=False)
    assert_same(decoded, value)
    assert all(tensor.data_ptr() % tensor.element_size() == 0 for tensor in decoded)


@pytest.mark.parametrize("view", [np.asarray, np.transpose, lambda a: a.view(">f4")])
def test_numpy_is_encoded_with_one_copy(view):
    array = view(np.ones((1024, 1024), np.float32))
    tracemalloc.start()
    encode(array)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert array.nbytes <= peak < 1.1 * array.nbytes


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_tensors_take_one_copy_each_way():
    # torch's allocations escape tracemalloc, so this watches a fresh process's peak.
    script = """
import pathlib, re, torch
from tensorferry import decode, encode
def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
x = torch.ones(4096, 4096)
kept = []
for step in (lambda: encode(x), lambda: encode(x.T), lambda: decode(kept[0]),
             lambda: decode(kept[0], copy=False)):
    before = peak()
    kept.append(step())
    print((peak() - before) * 1024 / x.nbytes)
"""
    copies = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert [float(count) for count in copies] == pytest.approx([1, 1, 1, 0], abs=0.15)


def nested(levels):
    return [nested(levels - 1)] if levels else 0


def freed():
    tensor = torch.ones(1000)
    tensor.untyped_storage().resize_(0)
    return tensor


def cycle():
    loop = []
    loop.append(loop)
    return loop


def test_the_limits_themselves_are_allowed():
    value = (nested(63), torch.ones([1] * 32))
    assert_same(decode(encode(value)), value)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(1, dtype=torch.complex128), "has dtype complex128.*complex64"),
        (lambda: torch.empty(1, dtype=torch.float4_e2m1fn_x2), "float4_e2m1fn_x2.*one of bool"),
        (lambda: torch.eye(2).to_sparse(), "sparse_coo.*to_dense"),
        (lambda: torch.eye(2).to_sparse_csr(), "sparse_csr.*to_dense"),
        (lambda: torch.quantize_per_tensor(torch.ones(1), 1, 0, torch.qint8), "dequantize"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "unbind"),
        (lambda: torch.ones(1, device="meta"), "no data"),
        (lambda: torch.ones([1] * 33), "rank 33.*limit of 32"),
        (lambda: np.array(["a"]), "tolist"),
        (lambda: np.array([None]), "tolist"),
        (lambda: np.ma.masked_equal([1, 2], 1), "masked"),
        (lambda: torch.masked.masked_tensor(torch.ones(1), torch.ones(1) > 0), "masked"),
        (torch.nn.UninitializedParameter, "lazy"),
        (freed, "no memory of its own"),
        (lambda: torch.empty(2**62, 0), "too large"),
        (lambda: {1}, "is a set"),
        (lambda: {(1, 2): 3}, "key of type tuple"),
        (lambda: nested(63), "limit of 64"),
        (cycle, "holds itself"),
    ],
)
def test_refusals_give_the_path_and_a_hint(make, message):
    with warnings.catch_warnings(action="ignore"):  # torch warns of its own prototypes
        unsendable = make()
    with pytest.raises(EncodeError, match=rf'^"out\.1.*{message}'):
        encode({"out": [0, unsendable]})


def test_a_header_over_the_limit_is_refused():
    with pytest.raises(EncodeError, match="over the limit of 16,777,216"):
        encode(["x" * 1000] * 17_000)


@given(values)
def test_a_messages_parts_hold_its_value(value):
    assert_same(read_parts(*Message(value).parts()), value)


def test_parts_borrow_a_dense_tensor_and_keep_it_alive():
    tensor = torch.arange(2.0**20)
    address = tensor.data_ptr()
    alive = weakref.ref(tensor)
    [borrowed] = read_parts(*Message([tensor]).parts())
    del tensor
    assert borrowed.data_ptr() == address
    assert alive() is not None
