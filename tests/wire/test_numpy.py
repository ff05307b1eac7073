"""Messages decoded as NumPy arrays."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from tensorferry import Client, Signature, Spec, decode, encode
from tensorferry.wire.signature import signature_from_plain, signature_to_plain
from tests.values import ALL_DTYPES, bits, noise, values


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_every_dtype_keeps_its_bits(dtype, copy):
    for shape in ((), (0, 3), (2, 3)):
        tensor = noise(dtype, *shape)
        array = decode(encode(tensor), copy=copy, arrays="numpy")
        assert (type(array), f"torch.{array.dtype}", array.shape) == (np.ndarray, str(dtype), shape)
        assert array.tobytes() == bits(tensor)
    assert encode(array.T) == encode(tensor.T)


@settings(max_examples=100)
@given(values)
def test_any_value_encodes_again_to_the_same_message(value):
    message = encode(value)
    assert encode(decode(message, arrays="numpy")) == message


def test_memory_is_borrowed_only_on_request_and_only_if_aligned():
    message = encode(np.arange(4.0))
    data = bytearray(message)
    shifted = memoryview(bytearray(b"x" + message))[1:]
    owned = decode(data, arrays="numpy")
    borrowed = decode(data, copy=False, arrays="numpy")
    data[-8:] = bytes(8)
    assert (owned[-1], borrowed[-1]) == (3, 0)
    assert decode(shifted, copy=False, arrays="numpy").flags.aligned
    assert decode(message, arrays="numpy").flags.writeable
    assert not decode(message, copy=False, arrays="numpy").flags.writeable


def test_a_bool_is_0_or_1():
    message = encode(np.array([0, 255], np.uint8).view(bool))
    assert decode(message, copy=False, arrays="numpy").tobytes() == b"\0\1"


def test_a_signature_reads_the_same_with_numpys_dtypes():
    parts = {str(dtype): Spec(dtype, ("batch", 2)) for dtype in ALL_DTYPES}
    inputs = {"x": Spec(dict, parts=parts), "y": Spec(torch.float64, optional=True), "z": Spec(int)}
    signature = signature_from_plain(signature_to_plain(Signature(inputs)), "numpy")
    assert str(signature) == str(Signature(inputs))
    for name, spec in signature.inputs["x"].parts.items():
        assert f"torch.{np.zeros(1, spec.dtype).dtype}" == name


def test_the_choice_is_checked_and_survives_pickling():
    with pytest.raises(ValueError, match='arrays to be "torch", "numpy" or None, got "np"'):
        Client(arrays="np")
    with pytest.raises(ValueError, match="arrays to be"):
        decode(encode(1), arrays=np)
    assert pickle.loads(pickle.dumps(Client(arrays="numpy")))._arrays == "numpy"
