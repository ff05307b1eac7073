"""A gRPC listener that is not the server, and notes what reaches it."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tensorferry.client.grpc.envelope import SERVICE


@contextlib.contextmanager
def grpc_listener(address, answer):
    """Yields the port of a server on which `answer` takes every Predictions call."""
    methods = {"Predictions": grpc.unary_unary_rpc_method_handler(answer)}
    with ThreadPoolExecutor(2) as pool:
        listener = grpc.server(pool, [grpc.method_handlers_generic_handler(SERVICE[1:], methods)])
        port = listener.add_insecure_port(address)
        listener.start()
        try:
            yield port
        finally:
            listener.stop(None).wait()


@contextlib.contextmanager
def stranger(host, port=0):
    """Yields its address, and a list of the key of each call that it got: None for no key."""
    keys = []

    def refuse(request, context):
        keys.append(dict(context.invocation_metadata()).get("authorization"))
        context.abort(grpc.StatusCode.PERMISSION_DENIED, "no")

    if host == "[::1]":
        require_ipv6()
    with grpc_listener(f"{host}:{port}", refuse) as bound:
        yield f"{host}:{bound}", keys


def require_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6 loopback")


def port_of(address):
    return int(address.rpartition(":")[2])
