import gc
import os

import psutil
import pytest

import tensorferry
from tensorferry.protocol import pool
from tests.served.helpers import each_protocol, eventually, holdings
from tests.served.test_forks import lines_of

pytestmark = [pytest.mark.engines("native"), each_protocol]

LARGE = ("fill", (0, 7, 2**21))


def lent(client):
    """A result in shared memory. The first call shows how much room that takes."""
    client.predict("probe", LARGE)
    return client.predict("probe", LARGE)


def test_a_kept_result_holds_no_descriptor_once_its_client_has_gone(server, direct):
    gc.collect()
    before, kept = holdings(os.getpid()), []
    for _ in range(5):
        with server.client(shared_memory=True, direct=direct) as client:
            kept.append(lent(client))
    assert holdings(os.getpid()) == (before[0], before[1] + 5)
    kept.append(lent(server.client(shared_memory=True, direct=direct)))  # never closed
    assert eventually(lambda: gc.collect() >= 0 and holdings(os.getpid())[0] == before[0])
    assert all(bool((result == 7).all()) for result in kept)
    kept.clear()
    assert holdings(os.getpid()) == before


def connections_to(server):
    port = int(server.address.rpartition(":")[2])
    own = psutil.Process().net_connections()
    return {each.laddr for each in own if each.raddr and each.raddr.port == port}


def test_a_kept_error_holds_no_descriptor_once_its_client_is_closed(server, direct):
    """An error's traceback still refers to the call's connection and segments."""
    gc.collect()
    connections, segments = connections_to(server), holdings(os.getpid())[0]
    with server.client(direct=direct) as client:
        lent(client)
        with pytest.raises(tensorferry.InferenceError) as failed:
            client.predict("probe", ("raise", "x" * 2**21))
        with pytest.raises(tensorferry.ModelNotFound) as refused:
            client.predict("missing", 1)
    assert holdings(os.getpid())[0] <= segments
    assert eventually(lambda: connections_to(server) <= connections)
    del failed, refused


def test_a_kept_error_holds_no_segment_that_has_gone_idle(server, direct, monkeypatch):
    gc.collect()
    segments = holdings(os.getpid())[0]
    with server.client(direct=direct) as client:
        lent(client)
        with pytest.raises(tensorferry.InferenceError) as failed:
            client.predict("probe", ("raise", "x" * 2**21))
        monkeypatch.setattr(pool, "_MAX_IDLE_S", 0)
        assert eventually(lambda: holdings(os.getpid())[0] <= segments)
    del failed


def test_a_segment_that_found_no_room_leaves_no_descriptor(server, direct):
    code = """
import resource, numpy
from tests.served.helpers import holdings
resource.setrlimit(resource.RLIMIT_FSIZE, (2**18, 2**18))
requests = [("echo", numpy.zeros(2**21, "uint8"))] * 20
with Client(shared_memory=True) as sharing:
    errors = list(sharing.map("probe", requests, in_flight=1, return_errors=True))
print(sum("File too large" in str(error) for error in errors), holdings(os.getpid())[0])
"""
    assert lines_of(server, code, direct) == ["20 0"]


def test_refusals_to_share_memory_leave_no_connections_behind(probe_archive, direct):
    server = tensorferry.serve(probe_archive, workers=1, shared_memory=False)
    with server, server.client(shared_memory=True, direct=direct) as client:
        errors = list(client.map("probe", [("echo", 1)] * 20, in_flight=1, return_errors=True))
        assert all("shared_memory=True, but" in str(error) for error in errors)
        assert eventually(lambda: len(connections_to(server)) <= 1)


def test_a_closed_clients_result_is_not_shared_with_a_child(server, direct):
    code = f"""
with Client(shared_memory=True) as closed:
    result = [closed.predict("probe", {LARGE}) for _ in range(2)].pop()
if not (child := os.fork()):
    result[:] = 0
    os._exit(0)
os.waitpid(child, 0)
print(result.min(), result.max())
"""
    assert lines_of(server, code, direct) == ["7 7"]


def test_running_out_of_descriptors_is_named(server, direct):
    code = """
import contextlib, resource
def use_all():
    files = []
    with contextlib.suppress(OSError):
        while True: files.append(open(os.devnull))
    return files
def attempt(caller):
    try: print(caller.predict("probe", ("echo", 1)))
    except tensorferry.Error as error: print(type(error).__name__, error)

echo()
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
unconnected = Client(retries=0)
files = use_all()
keyless = Client(retries=0)
files.pop().close()  # enough to connect, but not to read the key as well
attempt(keyless)
files += use_all()
attempt(unconnected)
for file in files: file.close()
keyless.wait_ready("probe")  # gRPC pauses after a connection has failed
attempt(keyless)
"""
    *failures, recovered = lines_of(server, code, direct)
    assert [line.split()[0] for line in failures] == ["Unavailable"] * 2
    assert all("too many open files" in line.lower() for line in failures)
    assert recovered == "1"
