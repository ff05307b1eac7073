"""TorchServe's gRPC service: its name, and the numbers of the protobuf fields that we use."""

NAME = "org.pytorch.serve.grpc.inference.InferenceAPIsService"

MODEL_NAME, MODEL_VERSION, INPUT = 1, 2, 3  # of PredictionsRequest
KEY, VALUE = 1, 2  # of a map's entry
PREDICTION = 1  # of PredictionResponse

PADDING_FIELD = "padding"  # makes a probe large, and means nothing
IF_READY = "tensorferry-if-ready", "true"  # metadata: the caller has another replica to try
