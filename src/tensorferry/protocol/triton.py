"""The headers of a call in Triton's or KServe's protocol, between the front and a worker."""

# Of a request.
SIZE_HEADER = "Inference-Header-Content-Length"  # how much of an HTTP body is JSON
KSERVE_HEADER = "url_protocol"  # "v1" on KServe's route for instances
# No HTTP caller can send a name with a colon.
METHOD_HEADER = "triton:method"  # one of the two below, if the call came by gRPC
INFER = "ModelInfer"
STREAM_INFER = "ModelStreamInfer"
SEQUENCE_HEADER = "triton:sequence"  # set if the front has made the call a part of a session
PADDING_HEADER = "triton:padding"  # how many bytes the front has put before an HTTP body

# Of a response.
PROTOBUF = "application/x-protobuf"  # the Content-Type of a ModelInferResponse
YIELDED_HEADER = "triton:yielded"  # set on each value of a generator

OWN_FORMATS = (
    "this model's handler has formats of its own, and only a TensorHandler's answer Triton's gRPC "
    "calls; use HTTP, or TorchServe's Predictions"
)
