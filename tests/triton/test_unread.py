"""gRPC streams that the server drops, because their callers have stopped reading."""

import os

import grpc
import psutil
import pytest

from benchmarks.archiver import archive
from tensorferry import serve
from tensorferry.interop.protobuf import sized_field
from tests.native.helpers import front_of, message
from tests.served.helpers import eventually
from tests.triton.conftest import HANDLERS
from tests.triton.helpers import HEADERS, KEY, request, typed

IMPATIENT = "from tensorferry.front import transfers; transfers._LONGEST_PAUSE_S = 6"


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    """A server that waits for a reader for seconds, instead of ten minutes."""
    folder = tmp_path_factory.mktemp("impatient")
    (folder / "sitecustomize.py").write_text(IMPATIENT)
    flood = archive(folder, "flood", HANDLERS / "flood.py")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        with serve(flood, engine="native", key=KEY) as server:
            yield server


def torchserves(path):
    data = message(path, {"accept": 2**28, "stream": True, "values": True})
    entry = *sized_field(1, b"data"), *sized_field(2, data)
    sent = b"".join([*sized_field(1, b"flood"), *sized_field(3, *entry)])
    return "/org.pytorch.serve.grpc.inference.InferenceAPIsService/StreamPredictions", sent


def tritons(path):
    sent = request("flood", typed("path", "BYTES", [1], bytes_contents=[path.encode()]))
    return "/inference.GRPCInferenceService/ModelStreamInfer", sent.SerializeToString()


@pytest.fixture
def dropped(request, impatient, tmp_path):
    closed = tmp_path / "closed"
    method, sent = request.param(str(closed))
    with grpc.insecure_channel(impatient.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        replies = channel.unary_stream(method)(sent, 40, list(HEADERS.items()))
        assert len(next(replies)) > 2**20
        assert eventually(closed.exists)
        yield replies


@pytest.mark.parametrize("dropped", [torchserves, tritons], indirect=True)
def test_a_caller_that_reads_on_is_told_why(dropped):
    with pytest.raises(grpc.RpcError) as caught:
        list(dropped)
    assert caught.value.code().name == "RESOURCE_EXHAUSTED"
    assert "went unread" in caught.value.details()


@pytest.mark.parametrize("dropped", [tritons], indirect=True)
def test_one_that_never_does_cannot_keep_the_last_reply_in_memory(dropped, impatient):
    front = front_of(impatient)
    assert eventually(
        lambda: all(each.status != psutil.CONN_ESTABLISHED for each in front.net_connections("tcp"))
    )
