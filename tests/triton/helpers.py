import queue

import grpc
import numpy as np
import tritonclient.grpc
from tritonclient.grpc.service_pb2 import ModelInferRequest
from tritonclient.utils import np_to_triton_dtype

KEY = "a-key-for-the-tests-of-triton"
MAX_REQUEST = 2**24
HEADERS = {"authorization": f"Bearer {KEY}"}
X = np.array([[1, -2, 3], [6, 5, 4]], np.float32)


class Bearer(tritonclient.grpc.InferenceServerClientPlugin):
    def __call__(self, request):
        request.headers.update(HEADERS)


class Keyed(grpc.UnaryUnaryClientInterceptor, grpc.StreamStreamClientInterceptor):
    def intercept_unary_unary(self, proceed, details, request):
        metadata = [*HEADERS.items(), *(details.metadata or ())]
        return proceed(details._replace(metadata=metadata, timeout=details.timeout or 120), request)

    intercept_stream_stream = intercept_unary_unary


def connect(server, triton):
    is_grpc = ".grpc" in triton.__name__
    address = server.address if is_grpc else server.http_address.removeprefix("http://")
    client = triton.InferenceServerClient(address)
    client.register_plugin(Bearer())
    return client


def inputs(triton, **arrays):
    return [
        triton.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
        for name, a in arrays.items()
    ]


def probing(triton, action, argument):
    return inputs(triton, action=np.array([action.encode()], object), argument=argument)


def typed(name, datatype, shape, **contents):
    return {"name": name, "datatype": datatype, "shape": shape, "contents": contents}


def request(model, *tensors, id="", **parameters):
    kinds = {bool: "bool_param", int: "int64_param", str: "string_param", float: "double_param"}
    parameters = {name: {kinds[type(value)]: value} for name, value in parameters.items()}
    return ModelInferRequest(model_name=model, id=id, inputs=tensors, parameters=parameters)


def action(name):
    return typed("action", "BYTES", [1], bytes_contents=[name.encode()])


class Replies:
    """A callback for tritonclient's streams."""

    def __init__(self):
        self._arrived = queue.Queue()

    def __call__(self, result, error):
        self._arrived.put(error or result)

    def take(self, count):
        return [self._arrived.get(timeout=120) for _ in range(count)]
