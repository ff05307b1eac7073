"""What every caller can rely on. The tests run against a real server of each engine."""

import grpc
import pytest
import torch

from benchmarks.archiver import archive
from tensorferry import pack, serve
from tests.paths import PROBE, TENSOR_HANDLER, TEST_HANDLERS
from tests.probing import counting_archive
from tests.served.helpers import key_of, spied


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="session")
def probe_archive(store):
    return archive(store, "probe", PROBE)


@pytest.fixture(scope="session")
def stock_archive(store, pose_file):
    return archive(store, "stock", TEST_HANDLERS / "stock.py", serialized_file=pose_file)


@pytest.fixture(scope="session")
def price_archive(store):
    (store / "example.csv").write_text("rooms,area\n1.5,2.5\n3,4\n")
    model = torch.nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[1.0, 100.0]])
    return pack(model, name="price", examples=[store / "example.csv"], store=store)


@pytest.fixture(scope="session")
def archives(request, store, probe_archive, stock_archive, pose_file):
    """Each costs 3 s on TorchServe and on Ray."""
    (store / "batched.yaml").write_text("batchSize: 4\nmaxBatchDelay: 2000\n")
    archives = [
        probe_archive,
        stock_archive,
        archive(store, "batched", PROBE, config_file=store / "batched.yaml"),
        archive(store, "joined", TEST_HANDLERS / "joined.py", config_file=store / "batched.yaml"),
        archive(store, "vision", TEST_HANDLERS / "vision.py"),
        archive(store, "pose", TENSOR_HANDLER, serialized_file=pose_file),
        archive(store, "existing", TEST_HANDLERS / "existing.py", serialized_file=pose_file),
        archive(store, "classifier", TEST_HANDLERS / "classifier.py"),
        archive(store, "decoding", TEST_HANDLERS / "decoding.py"),
        counting_archive(store),
        counting_archive(store, "picky"),
        archive(store, "photo", TEST_HANDLERS / "photo.py"),
        archive(store, "twice", PROBE, "1.0"),
        archive(store, "twice", PROBE, "2.0"),
    ]
    if any(item.path.stem == "test_tables" for item in request.session.items):
        archives.append(request.getfixturevalue("price_archive"))  # which is slow to pack
    return archives


@pytest.fixture(scope="package")
def server(archives, engine):
    with pytest.MonkeyPatch.context() as patch:
        # Kernels, and so the last bits of a result, differ with the number of threads.
        patch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
        running = serve(*archives, engine=engine)
    with running:
        yield running


@pytest.fixture
def direct():
    """The client's own choice, unless a test is marked with `each_protocol`."""


@pytest.fixture
def client(server, direct):
    with server.client(direct=direct, retries=0) as connected:
        yield spied(connected)


@pytest.fixture
def by_grpc(server):
    with server.client(direct=False, retries=0) as connected:
        yield spied(connected)


@pytest.fixture
def wire(server):
    with server.client(direct=False, shared_memory=False, retries=0) as connected:
        yield spied(connected)


@pytest.fixture
def shared(server):
    with server.client(direct=False, shared_memory=True, retries=0) as connected:
        yield spied(connected)


@pytest.fixture
def token(server):
    return key_of(server)


@pytest.fixture
def stock_call(server, token, generated):
    """Calls an RPC through TorchServe's generated stubs."""
    messages, services = generated
    with grpc.insecure_channel(
        server.address, [("grpc.max_receive_message_length", -1)]
    ) as channel:
        stub = services.InferenceAPIsServiceStub(channel)
        yield lambda rpc, model, **fields: getattr(stub, rpc)(
            messages.PredictionsRequest(model_name=model, input=fields),
            metadata=[("authorization", f"Bearer {token}")],
            timeout=30,
        )


@pytest.fixture
def rpc(server, token, generated):
    """As `stock_call`, but gives a list of the replies, or the status and its first line."""
    messages, services = generated

    def call(method, model, version="", key=token, **fields):
        request = messages.PredictionsRequest(model_name=model, model_version=version, input=fields)
        metadata = [("authorization", f"Bearer {key}")] if key else []
        try:
            replies = getattr(stub, method)(request, metadata=metadata, timeout=120)
            return [r.prediction for r in ([replies] if method == "Predictions" else replies)]
        except grpc.RpcError as error:
            return error.code().name, error.details().partition("\n")[0]

    with grpc.insecure_channel(server.address) as channel:
        stub = services.InferenceAPIsServiceStub(channel)
        yield call


@pytest.fixture
def same_worker(client):
    """Fails the test if it costs the probe its worker."""
    before = client.predict("probe", ("status",))["pid"]
    yield
    assert client.predict("probe", ("status",))["pid"] == before
