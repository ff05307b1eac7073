"""TorchServe's gRPC service: its name, and the numbers of the protobuf fields that we use."""

NAME = "org.pytorch.serve.grpc.inference.InferenceAPIsService"

# Of PredictionsRequest.
MODEL_NAME = 1
MODEL_VERSION = 2
INPUT = 3
# Of a map's entry.
KEY = 1
VALUE = 2
# Of PredictionResponse.
PREDICTION = 1

PADDING_FIELD = "padding"  # makes a probe large, and means nothing
JSON_FIELD = "tensorferry-json"  # lists, as JSON, the inputs that a handler is to get parsed
IF_READY = "tensorferry-if-ready", "true"  # metadata: the caller has another replica to try
