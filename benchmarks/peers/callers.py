"""Each system's client, as its own documentation uses it.

A caller takes an array and gives one. One int32 asks for that many floats; others are echoed.
Every client starts from an array in ordinary memory, and may leave its result where it arrived.
"""

import asyncio
import contextlib
import http.client
import socket
import uuid
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
import tritonclient.grpc
import tritonclient.http
from numpy.typing import NDArray
from tritonclient.utils import shared_memory

import tensorferry
from benchmarks.stubs import stock_stub

Caller = Callable[[NDArray[Any]], Any]


@contextlib.contextmanager
def ours(client: tensorferry.Client, capacity: int) -> Iterator[Caller]:
    yield lambda x: client.predict("ramp", x)


@contextlib.contextmanager
def ours_async(
    server: tensorferry.Server, options: dict[str, Any], capacity: int
) -> Iterator[Caller]:
    """The time includes starting and stopping the event loop, which a real program does not."""
    client = tensorferry.AsyncClient(server.address, key_file=server.key_file, **options)
    with asyncio.Runner() as runner:
        run = runner.get_loop().run_until_complete
        yield lambda x: run(client.predict("ramp", x))
        run(client.close())


@contextlib.contextmanager
def bare_socket(port: int, capacity: int) -> Iterator[Caller]:
    buffer = np.empty(capacity, np.uint8).data
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def call(x: NDArray[Any]) -> Any:
            connection.sendmsg([x.nbytes.to_bytes(8, "little"), x.data])
            reply = buffer[: int.from_bytes(connection.recv(8, socket.MSG_WAITALL), "little")]
            filled = 0
            while filled < len(reply):  # which measures faster than MSG_WAITALL
                filled += connection.recv_into(reply[filled:]) or len(reply)
            return np.frombuffer(reply, np.float32)

        yield call


@contextlib.contextmanager
def bare_stub(
    server: tensorferry.Server, stubs: tuple[ModuleType, ModuleType], capacity: int
) -> Iterator[Caller]:
    with stock_stub(server, stubs) as fetch:
        yield lambda x: np.frombuffer(fetch("bare_ramp", {"data": x.tobytes()}), np.float32)


@contextlib.contextmanager
def tensor_stub(
    server: tensorferry.Server, stubs: tuple[ModuleType, ModuleType], capacity: int
) -> Iterator[Caller]:
    with stock_stub(server, stubs) as fetch:
        yield lambda x: tensorferry.decode(fetch("ramp", {"data": tensorferry.encode(x)}))


@contextlib.contextmanager
def triton(library: ModuleType, port: int, capacity: int) -> Iterator[Caller]:
    """`library` is tritonclient.grpc or tritonclient.http."""
    with library.InferenceServerClient(f"127.0.0.1:{port}") as client:

        def call(x: NDArray[Any]) -> Any:
            model, tensor = _triton_input(library, x)
            tensor.set_data_from_numpy(x)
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
