"""Making and comparing values, bit for bit."""

import math
import struct

import torch
from hypothesis import strategies as st

ALL_DTYPES = [
    torch.bool,
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
    *(torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz),
]


def noise(dtype, *shape, seed=0):
    """Random bit patterns, so NaNs with payloads and subnormals too."""
    generator = torch.Generator().manual_seed(seed)
    count = math.prod(shape) * dtype.itemsize
    if not count:
        return torch.empty(shape, dtype=dtype)
    top = 2 if dtype is torch.bool else 256
    octets = torch.randint(top, (count,), dtype=torch.uint8, generator=generator)
    return octets.view(dtype).reshape(shape)


def bits(tensor):
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype)
    dense.view(tensor.shape).copy_(tensor.detach())
    return dense.view(torch.uint8).numpy().tobytes()


def fingerprint(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(value.shape), bits(value)
    if isinstance(value, dict):
        return dict, [(fingerprint(key), fingerprint(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), [fingerprint(item) for item in value]
    if isinstance(value, float):
        return float, struct.pack("d", value)
    return type(value), value


def assert_same(actual, expected):
    same = fingerprint(actual) == fingerprint(expected)
    assert same, f"{actual!r:.600} differs from {expected!r:.600}"


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    tensor = noise(draw(st.sampled_from(ALL_DTYPES)), *shape, seed=draw(st.integers(0, 99)))
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    if shape and draw(st.booleans()):
        tensor = tensor[draw(st.integers(0, 1)) :: draw(st.integers(1, 3))]
    return tensor.expand(2, *tensor.shape) if draw(st.booleans()) else tensor


texts = st.text(st.characters(exclude_categories=[]), max_size=6)
colliding_keys = st.sampled_from(["a", "a.0", "0", 0, "", ".", "a~1", "tensor", "__metadata__"])
scalars = st.none() | st.booleans() | st.integers() | st.floats() | texts
values = st.recursive(
    tensors() | scalars | st.binary(max_size=9),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(colliding_keys | scalars, inner, max_size=3)
    ),
    max_leaves=8,
)
