"""Each system's client, as its own documentation uses it.

A caller takes an array and gives one. One int32 asks for that many floats; others are echoed.
Every client starts from an array in ordinary memory, and may leave its result where it arrived.
"""

from __future__ import annotations

import contextlib
import http.client
import socket
import ssl
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import tritonclient.grpc
import tritonclient.http
from numpy.typing import NDArray
from tritonclient.utils import shared_memory

import tensorferry
from benchmarks.peers.servers import socket_server
from benchmarks.stubs import stock_stub

Caller = Callable[[NDArray[Any]], Any]


@contextlib.contextmanager
def ours(client: tensorferry.Client, capacity: int) -> Iterator[Caller]:
    yield lambda x: client.predict("ramp", x)


@contextlib.contextmanager
def ours_at(
    address: str, key_file: Path, options: dict[str, Any], model: str, capacity: int
) -> Iterator[Caller]:
    with tensorferry.Client(address, key_file=key_file, **options) as client:
        yield lambda x: client.predict(model, x)


@contextlib.contextmanager
def bare_socket(port: int, authority: Path | None, capacity: int) -> Iterator[Caller]:
    """With an `authority` to trust, it uses TLS."""
    buffer = np.empty(capacity, np.uint8).data
    connection = socket.create_connection(("127.0.0.1", port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if authority:
        context = ssl.create_default_context(cafile=authority)
        connection = context.wrap_socket(connection, server_hostname="127.0.0.1")

    def call(x: NDArray[Any]) -> Any:
        socket_server.send(connection, x.data.cast("B"))
        return np.frombuffer(socket_server.receive(connection, buffer), np.float32)

    with connection:
        yield call


@contextlib.contextmanager
def bare_stub(
    server: tensorferry.Server, stubs: tuple[ModuleType, ModuleType], capacity: int
) -> Iterator[Caller]:
    with stock_stub(server, stubs) as fetch:
        yield lambda x: np.frombuffer(fetch("bare_ramp", {"data": x.tobytes()}), np.float32)


@contextlib.contextmanager
def triton(protocol: str, port: int, key: dict[str, str] | None, capacity: int) -> Iterator[Caller]:
    """`protocol` is grpc or http. With the header of a `key`, the server is ours."""
    library = getattr(tritonclient, protocol)
    with library.InferenceServerClient(f"127.0.0.1:{port}") as client:

        def call(x: NDArray[Any]) -> Any:
            model, tensor = _triton_input(library, x)
            tensor.set_data_from_numpy(x)
            if key:
                return client.infer("ramp", [tensor], headers=key).as_numpy("tensor")
            return client.infer(model, [tensor]).as_numpy("y")

        yield call


@contextlib.contextmanager
def triton_shared(port: int, capacity: int) -> Iterator[Caller]:
    """Its regions are made and registered once, outside the timing."""
    names = [f"bench_{uuid.uuid4().hex}" for _ in range(2)]
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{port}"))
        regions = [shared_memory.create_shared_memory_region(n, f"/{n}", capacity) for n in names]
        for name, region in zip(names, regions, strict=True):
            stack.callback(shared_memory.destroy_shared_memory_region, region)
            client.register_system_shared_memory(name, f"/{name}", capacity)
            stack.callback(client.unregister_system_shared_memory, name)
        output = tritonclient.grpc.InferRequestedOutput("y")
        output.set_shared_memory(names[1], capacity)

        def call(x: NDArray[Any]) -> Any:
            model, tensor = _triton_input(tritonclient.grpc, x)
            if model == "echo":
                shared_memory.set_shared_memory_region(regions[0], [x])
                tensor.set_shared_memory(names[0], x.nbytes)
            else:
                tensor.set_data_from_numpy(x)
            shape = client.infer(model, [tensor], outputs=[output]).get_output("y").shape
            return shared_memory.get_contents_as_numpy(regions[1], np.float32, shape)

        yield call


@contextlib.contextmanager
def mosec(port: int, capacity: int) -> Iterator[Caller]:
    """Bare bytes over HTTP, which LitServe takes too."""
    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    ) as connection:

        def call(x: NDArray[Any]) -> Any:
            connection.request("POST", "/inference", x.data.cast("B"))
            return np.frombuffer(connection.getresponse().read(), np.float32)

        yield call


def _triton_input(library: ModuleType, x: NDArray[Any]) -> tuple[str, Any]:
    model, dtype = ("reply", "INT32") if x.dtype == np.int32 else ("echo", "FP32")
    return model, library.InferInput("x", list(x.shape), dtype)
