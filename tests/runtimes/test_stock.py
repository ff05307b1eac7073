"""The client against TorchServe. The other callers' tests run here only on the native server."""

import tensorferry
from benchmarks.archiver import archive
from tests.every_path import call_on_every_path
from tests.paths import PROBE


def test_whole_replies_chunks_shared_memory_and_streams(tmp_path):
    with tensorferry.serve(archive(tmp_path, "probe", PROBE), engine="torchserve") as server:
        call_on_every_path(server.address, "probe")
