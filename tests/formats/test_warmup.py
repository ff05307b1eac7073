import gzip
import struct
import subprocess
import sys
import zipfile

import pytest
import torch

import tensorferry
from tensorferry import DecodeError, TooLarge
from tensorferry.files.binary.tfrecord import write_records
from tensorferry.files.binary.warmup import WarmupRequest, write_warmup
from tensorferry.files.mar import read_archive
from tensorferry.files.readers import read_contents
from tensorferry.files.requests import read_requests
from tensorferry.interop.protobuf import integer_field
from tests.compat import zip_equal
from tests.formats.samples import (
    EXPECTED,
    FOLDER,
    assert_holds,
    good,
    predict_log,
    proto,
    sample,
    sized,
    value_in,
)
from tests.values import assert_same

SEVERAL = "warmup/several_records/tf_serving_warmup_requests"


@pytest.mark.parametrize("change", [bytes, gzip.compress])
@pytest.mark.parametrize("name", good("warmup"))
def test_tensorflows_files(name, change):
    expected = EXPECTED[name]["records"] * EXPECTED[name].get("records_repeated", 1)
    records = read_contents(change(sample(name))).records
    for (value, facts), wanted in zip_equal(records, expected):
        spec = wanted["model_spec"]
        assert (facts["kind"], facts["model"]) == (wanted["kind"], spec["name"])
        assert (facts["signature"], facts.get("version")) == (
            spec["signature_name"],
            spec["version"],
        )
        assert facts.get("output_filter", []) == wanted.get("output_filter", [])
        rows = [value]
        if "examples" in wanted:
            rows = [dict(zip_equal(value, row)) for row in zip_equal(*value.values())]
        for row, tensors in zip_equal(rows, wanted.get("examples") or [wanted["inputs"]]):
            assert row.keys() == tensors.keys()
            for key, tensor in tensors.items():
                assert_holds(row[key], tensor)


def test_what_we_write_is_what_tensorflow_wrote():
    for name, model in [("tensor_content", "demo"), ("jpeg", "resnet")]:
        data = sample(f"warmup/{name}/tf_serving_warmup_requests")
        values = [record.value for record in read_contents(data).records]
        assert write_warmup([WarmupRequest(value, model) for value in values]) == data


def example(**features):
    entries = [sized(1, sized(1, name.encode()), sized(2, data)) for name, data in features.items()]
    return sized(1, *entries)


def test_multi_inference_with_a_context_and_uneven_features():
    one = sized(3, integer_field(1, 1))
    half = sized(2, sized(1, struct.pack("<f", 0.5)))
    examples = sized(1, example(n=one)) + sized(1, example(s=sized(1, sized(1, b"a"))))
    tasks = [sized(1, sized(1, sized(1, b"m"), sized(3, name))) for name in (b"c", b"r")]
    request = b"".join(tasks) + sized(2, sized(2, examples, sized(2, example(q=half))))
    [(value, facts)] = read_contents(write_records([sized(4, sized(1, request))])).records
    assert facts == {"model": "m", "signature": "c, r", "kind": "multi-inference"}
    uneven = [torch.tensor([1]), torch.empty(0, dtype=torch.int64)]
    assert_same(value, {"n": uneven, "s": [[], [b"a"]], "q": torch.full((2, 1), 0.5)})


def test_each_request_of_a_streamed_log_is_a_record():
    def request(byte):
        x = sized(2, sized(1, b"x"), sized(2, proto(4, [1], sized(4, byte))))
        return sized(1, sized(1, sized(1, b"m")), x)

    log = sized(7, request(b"\1"), request(b"\2"), sized(2, b""))
    records = read_contents(write_records([log])).records
    assert [value["x"].tolist() for value, _ in records] == [[1], [2]]
    assert (records[0].facts["model"], records[0].facts["kind"]) == ("m", "predict")
    with pytest.raises(TooLarge, match="at most 1,000"):
        read_contents(write_records([sized(7, request(b"\1") * 1001)]))


def flipped(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (sample("warmup/bad_data_crc/tf_serving_warmup_requests"), "record 1, .* data .* checksum"),
        (
            sample("warmup/bad_truncated/tf_serving_warmup_requests"),
            "record 3, at byte 191, is cut short: expected 134 bytes, got 125",
        ),
        (flipped(sample(SEVERAL), 0), "record 1, .* length .* checksum"),
        (flipped(sample(SEVERAL), 191), "record 3, .* length .* checksum"),
        (sample(SEVERAL) + b"\n", "record 4, .* cut short"),
        (sample(SEVERAL) + write_records([sized(5, b"")]), "record 4: .* got a session run"),
        (write_records([example(n=b"")]), "record 1: .* training data"),
        (write_records([sized(6, b"")]), "record 1: .* with a request"),
        (write_records([sized(2, sized(1, b""))]), "record 1: .* at least one"),
        (write_records([predict_log(proto(1, [2], sized(4, b"ab")))]), 'record 1: input "x": exp'),
    ],
)
def test_damage_names_the_record_and_the_reason(data, cause):
    with pytest.raises(DecodeError, match=cause):
        read_contents(data)


def test_as_many_records_as_tf_serving_takes():
    inputs = {name: torch.ones(1, 8, dtype=torch.int64) for name in ("ids", "mask", "types")}
    data = write_warmup([WarmupRequest(inputs)] * 1000)
    assert len(read_contents(data).records) == 1000
    with pytest.raises(TooLarge, match="1,000 records"):
        read_contents(data + sample(SEVERAL))
    with pytest.raises(TooLarge, match="1,000 records"):
        write_warmup([WarmupRequest(inputs)] * 1001)


def test_a_record_that_starts_like_another_format():
    # The length comes first, and can spell "{", "[" or gzip's magic; so can its checksum.
    for size in (*range(60, 600), 0x088B1F - 28):
        strings = {"x": bytes(size)}
        assert value_in(write_warmup([WarmupRequest(strings, signature="")])) == strings


def test_a_lone_tensor_is_an_example_as_it_would_be_a_request(tmp_path):
    (tmp_path / "file").write_bytes(write_warmup([WarmupRequest({"tensor": torch.ones(1)})] * 2))
    assert_same(read_requests(tmp_path / "file", {}).values, [torch.ones(1)] * 2)


class Double(torch.nn.Module):
    def forward(self, x):
        return x * 2


def test_one_file_gives_pack_several_examples(tmp_path):
    examples = [torch.ones(3, 4), FOLDER / SEVERAL]
    path = tensorferry.pack(torch.jit.script(Double()), name="m", examples=examples, store=tmp_path)
    facts = read_archive(path)
    assert facts.examples[1:] == [
        f"example-{n + 1}-tf_serving_warmup_requests-record-{n}.safetensors" for n in (1, 2, 3)
    ]
    with zipfile.ZipFile(path) as archive:
        last = tensorferry.decode(archive.read(facts.examples[-1]))
    assert_holds(last["x"], EXPECTED[SEVERAL]["records"][2]["inputs"]["x"])
    assert facts.signature["inputs"]["x"]["dtype"] == "float32"


def test_a_worker_loads_no_reader_of_tensor_files():
    script = """
import sys
sys.modules.update(dict.fromkeys(["google", "google_crc32c", "click", "charset_normalizer"]))
from tensorferry.files import checkpoints, labels, mar, models
from tensorferry.interop import compression, leaves, tensor_proto
from tensorferry.interop.triton import bodies, signatures
print(*sorted(name.split(".")[2] for name in sys.modules if name.startswith("tensorferry.files.")))
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert loaded.split() == ["checkpoints", "disk", "labels", "mar", "members", "models", "needs"]
