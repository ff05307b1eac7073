import gzip
import json
import math
import zlib

import ml_dtypes
import numpy as np
import pytest
import torch
import tritonclient.http as http
from tritonclient.utils import triton_to_np_dtype

from tensorferry import DecodeError, InvalidInput, TooLarge
from tensorferry.interop.compression import inflate
from tensorferry.interop.triton import bodies as triton
from tensorferry.interop.triton.bodies import Request, RequestedOutput
from tensorferry.interop.triton.tensors import DATATYPES
from tests.formats.samples import EXPECTED, assert_holds, good, sample
from tests.values import assert_same, bits, noise

generate = http.InferenceServerClient.generate_request_body
BINARY = Request({}, binary_data_output=True)


def read(body, json_size=None):
    return triton.read_request(memoryview(body), json_size)


def answer(outputs, request=BINARY, *labels, **options):
    """As Triton's own client reads it."""
    body, size = triton.write_response("m", "1.0", request, outputs, *labels, **options)
    return http.InferenceServerClient.parse_response_body(body, header_length=size)


def entry(datatype, shape, **fields):
    return {"name": "x", "datatype": datatype, "shape": shape, **fields}


def from_json(datatype, shape, data):
    return triton.request_from_json({"inputs": [entry(datatype, shape, data=data)]}).inputs["x"]


def with_bytes(datatype, shape, data, size=None):
    parameters = {"binary_data_size": len(data) if size is None else size}
    return json.dumps({"inputs": [entry(datatype, shape, parameters=parameters)]}).encode() + data


@pytest.mark.parametrize("knows_size", [True, False])
@pytest.mark.parametrize("name", good("triton_"))
def test_bodies_from_the_real_tools(name, knows_size):
    facts = EXPECTED[name]
    is_request = "request" in name.partition("/")[0]
    reader = triton.read_request if is_request else triton.read_response
    values = reader(memoryview(sample(name)), facts["header_length"] if knows_size else None)[0]
    expected = facts["inputs" if is_request else "outputs"]
    assert list(values) == [tensor["name"] for tensor in expected]
    for tensor in expected:
        assert_holds(values[tensor["name"]], tensor)


def test_what_a_request_asks_for():
    mixed = read(sample("triton_request/mixed.bin"))
    assert mixed[1:4] == ((("y", True, 0), ("z", False, 0)), False, "42")
    assert read(sample("triton_request/class_count.bin")).outputs[0] == ("NMS", True, 10)
    assert read(sample("triton_request/fp32.bin"))[1:4] == ((), True, None)
    outputs = [{"name": "a"}, {"name": "b", "parameters": {"binary_data": False}}]
    document = {"inputs": [], "outputs": outputs, "parameters": {"binary_data_output": True}}
    assert [output.binary for output in triton.request_from_json(document).outputs] == [True, False]


@pytest.mark.parametrize("name", [n for n in good("triton_response") if "class_count" not in n])
def test_responses_are_byte_for_byte_tritons(name):
    response = triton.read_response(memoryview(sample(name)), None)
    request = read(sample(EXPECTED[name]["request"]))
    written = triton.write_response(response.model_name, "1", request, response.outputs)
    assert written == (sample(name), EXPECTED[name]["header_length"])


def test_a_detector_is_ranked_as_triton_ranks_it_and_otherwise_left_whole():
    boxes = triton.read_response(memoryview(sample("triton_response/class_count_absent.bin")), None)
    request = read(sample("triton_request/class_count.bin"))
    body, _ = triton.write_response("ssd", "1", request, boxes.outputs)
    assert body == sample("triton_response/class_count.bin")
    assert answer(boxes.outputs).as_numpy("NMS").shape == (1, 1, 10, 7)


@pytest.mark.parametrize("shape", [(2, 3), (), (0, 3)])
@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("datatype", DATATYPES)
def test_every_datatype_both_ways_with_the_real_client(datatype, binary, shape):
    tensor = noise(DATATYPES[datatype], *shape)
    if not binary and tensor.is_floating_point():
        tensor = tensor.nan_to_num()
    array = np.frombuffer(bits(tensor), triton_to_np_dtype(datatype)).reshape(shape)
    sent = http.InferInput("x", list(shape), datatype)
    sent.set_data_from_numpy(array, binary_data=binary or array.dtype == ml_dtypes.bfloat16)
    request = read(*generate([sent], [http.InferRequestedOutput("x", binary)]))
    assert_same(request.inputs["x"], tensor)
    back = answer(request.inputs, request).as_numpy("x")
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, shape, array.tobytes())


@pytest.mark.parametrize("binary", [True, False])
def test_strings_both_ways_with_the_real_client(binary):
    strings = [[b'}"\\', b""], ["é".encode(), b"\0{"]]
    sent = http.InferInput("x", [2, 2], "BYTES")
    body, _ = generate([sent.set_data_from_numpy(np.array(strings, object), binary)])
    request = read(body)
    assert request.inputs == {"x": strings}
    assert answer(request.inputs).as_numpy("x").tolist() == strings
    assert from_json("BYTES", [], ["one"]) == b"one"


def test_a_written_request_reads_back():
    asked = (RequestedOutput("y", False, 3),)
    request = Request({"x": torch.rand(3, 2).T, "s": [b"a"]}, asked, True, "\ud800é")
    back = read(*triton.write_request(request))
    assert_same(back.inputs, request.inputs)
    assert back[1:] == request[1:]


@pytest.mark.parametrize("padding", range(4))
def test_tensors_are_aligned_and_never_write_to_bytes(padding):
    body = b" " * padding + with_bytes("FP32", [2], bytes(8))
    assert read(bytearray(body)).inputs["x"].data_ptr() % 4 == 0
    read(body).inputs["x"].add_(1)
    assert body.endswith(bytes(8))


@pytest.mark.parametrize(
    ("size", "hint"),
    [
        (0, "got 0; no bytes at all"),
        (393_216, "got 393,216; that is 1/4 of the size, so the data is probably uint8"),
        (3_145_728, "got 3,145,728; that is 2 times the size, so the data is probably float64"),
        (4_718_592, "3 times the size, so the shape may lack an axis"),
        (5, "got 5; check the shape"),
    ],
)
def test_a_wrong_size_names_the_likely_mistake(size, hint):
    with pytest.raises(DecodeError, match=f'input "x": expected 1,572,864 bytes .*{hint}'):
        read(with_bytes("FP32", [512, 768, 1], bytes(size)))


def test_the_real_tools_own_empty_tensors_are_refused():
    with pytest.raises(DecodeError, match=r'"input_1": expected 1,572,864 bytes .* got 0'):
        read(sample("triton_request/bad_no_data.bin"))
    with pytest.raises(DecodeError, match=r'"y": expected 24 bytes .* got 0'):
        triton.read_response(memoryview(sample("triton_response/bad_size_0.bin")), None)


@pytest.mark.parametrize(
    ("datatype", "value"),
    [
        *[("UINT8", value) for value in (1.5, 300, -1, True, "1", None, math.nan, {})],
        *[("INT64", value) for value in (2**63, 2.0**53, math.inf)],
        *[("UINT64", 2**64), ("FP16", 70000), ("FP32", 1e39), ("FP64", 10**400), ("FP32", "1")],
        *[("BOOL", 2), ("BYTES", 1)],
    ],
)
def test_json_values_that_do_not_fit_are_refused(datatype, value):
    fine = {"BOOL": True, "BYTES": ""}.get(datatype, 1)
    with pytest.raises((DecodeError, InvalidInput), match=r'"x": at \[1\]: expected .*, got '):
        from_json(datatype, [2], [fine, value])


def test_json_values_that_fit_are_exact():
    assert from_json("INT64", [2, 1], [[2.0], [2**53 + 1]]).tolist() == [[2], [2**53 + 1]]
    assert from_json("UINT64", [1, 2], [1.0, 2**64 - 1]).tolist() == [[1, 2**64 - 1]]
    assert from_json("BF16", [2], [1, -math.inf]).tolist() == [1, -math.inf]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"[1]", "expected JSON such as"),
        (b'{"inputs": [', "valid JSON"),
        (b'{"inputs": [], "inputs": []}', "more than once"),
        (b'{"inputs": [], "id": 7}', '"id" to be str'),
        (b'{"inputs": [1e999]}', "fits float64"),
        (with_bytes("FP32", [2], bytes(4), 8), "cut short"),
        (with_bytes("FP32", [1], bytes(8), 4), "expected 4 bytes after the JSON, got 8"),
        (with_bytes("FP32", [-1], b""), "sizes from 0 up"),
        (with_bytes("fp32", [1], bytes(4)), 'did you mean "FP32"'),
        (with_bytes("BYTES", [1], b"hello"), "starts with its length"),
        (with_bytes("BYTES", [1], bytes(8)), "counts strings"),
        ([entry("INT8", [2, 2], data=[[1], [2, 3, 4]])], "ragged"),
        ([entry("INT8", [3, 2], data=[[1, 2, 3], [4, 5, 6]])], r"nested as \[2, 3\]"),
        ([entry("INT8", [3], data=[1])], "expected 3 values"),
        ([entry("INT8", [1], data=[1])] * 2, "more than once"),
        ([entry("INT8", [1], data=[1], parameters={"binary_data_size": 1})], "got both"),
    ],
)
def test_malformed_bodies(body, cause):
    with pytest.raises(DecodeError, match=cause):
        read(body if isinstance(body, bytes) else json.dumps({"inputs": body}).encode())


def test_unsupported_features_are_refused_by_name():
    plain = http.InferInput("x", [1], "INT8").set_data_from_numpy(np.zeros(1, np.int8))
    shared = http.InferInput("x", [1], "INT8")
    output = http.InferRequestedOutput("y")
    shared.set_shared_memory("region", 1)
    output.set_shared_memory("region", 1)
    for body, feature in [
        (generate([shared]), "shared memory"),
        (generate([plain], [output]), "shared memory"),
        (generate([plain], sequence_id=7), "sequences"),
        ((b"\0", 0), "raw binary"),
    ]:
        with pytest.raises(InvalidInput, match=f"Triton's {feature}.* not supported"):
            read(*body)
    assert list(read(*generate([plain], priority=1, timeout=5)).inputs) == ["x"]


def test_classes_by_row_with_labels_ties_and_nan():
    scores = {"y": torch.tensor([[1, math.nan, 1], [0, 2, -1]], dtype=torch.bfloat16)}
    request = Request({}, (RequestedOutput("y", False, 2),))
    assert answer(scores, request, {"0": "a:b"}, by_row=["y"]).as_numpy("y").tolist() == [
        ["1.000000:0:a:b", "1.000000:2"],
        ["2.000000:1", "0.000000:0:a:b"],
    ]
    assert answer(scores, request).as_numpy("y").tolist() == ["2.000000:4", "1.000000:0"]
    counts = {"y": np.array([0, 2**64 - 1], np.uint64)}
    assert answer(counts, request, ["a"]).as_numpy("y").tolist() == [f"{2**64 - 1}:1", "0:0:a"]


def test_outputs_that_are_not_plain_tensors():
    eights = torch.tensor([0.5, 448]).to(torch.float8_e4m3fn)
    outputs = {"text": "é", "n": 3, "p": [0.5, 1], "ok": True, "none": None, "f8": eights}
    outputs |= {"rows": [torch.ones(2)] * 2, "far": torch.tensor([math.inf, -math.inf, math.nan])}
    result = answer(outputs, Request({}))
    assert str(
        [(o["datatype"], o["shape"], o["data"]) for o in result.get_response()["outputs"]]
    ) == str(
        [
            ("BYTES", [], ["é"]),
            ("INT64", [], [3]),
            ("FP64", [2], [0.5, 1.0]),
            ("BOOL", [], [True]),
            ("FP32", [2], [0.5, 448.0]),
            ("FP32", [2, 2], [1.0] * 4),
            ("FP32", [3], [math.inf, -math.inf, math.nan]),
        ]
    )


@pytest.mark.parametrize(
    ("value", "asked", "cause"),
    [
        (torch.ones(1), ("logit", True, 0), 'did you mean "logits"'),
        (torch.ones(1, dtype=torch.complex64), ("logits", True, 0), "no datatype for complex64"),
        (torch.ones(1).to_sparse(), ("logits", True, 0), "to_dense"),
        (b"\xff", ("logits", False, 0), "ask for binary_data"),
        ([b"a"], ("logits", True, 1), "class_count needs real numbers"),
        ([[1], [1, 2]], ("logits", True, 0), "equal length"),
    ],
)
def test_outputs_that_cannot_be_given_as_asked(value, asked, cause):
    with pytest.raises(InvalidInput, match=cause):
        answer({"logits": value}, Request({}, (RequestedOutput(*asked),)))


def test_limits():
    with pytest.raises(TooLarge, match="ask for binary_data"):
        answer({"y": torch.zeros(1).expand(2**30)}, Request({}))
    for shape in ([2**40, 0], [2**40]):
        with pytest.raises(TooLarge, match="strings, lists"):
            read(with_bytes("BYTES", shape, b""))
    assert read(with_bytes("UINT8", [2**20], b"[" * 2**20)).inputs["x"].unique().tolist() == [91]


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_compressed_bodies(compress):
    data = np.random.default_rng(0).bytes(50_000)
    assert inflate(compress(data) * 2, 100_000) == data * 2
    with pytest.raises(TooLarge, match="49,999 bytes once inflated"):
        inflate(compress(data), 49_999)
    with pytest.raises(DecodeError, match="cut short"):
        inflate(compress(data)[:-1], 50_000)
