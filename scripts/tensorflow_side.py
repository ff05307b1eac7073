"""The half of check_tensorflow.py that runs where TensorFlow is, and torch is not."""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

# By name, as the environment that checks our types does not have them.
tf = import_module("tensorflow")
logs = import_module("tensorflow_serving.apis.prediction_log_pb2")
protos = import_module("tensorflow.core.framework.tensor_pb2")


def parse(data: bytes) -> Any:
    """With TensorFlow's own C++ parser, which is the one that TF Serving uses."""
    return tf.io.parse_tensor(data, tf.as_dtype(protos.TensorProto.FromString(data).dtype))


def described(tensor: Any) -> list[Any]:
    flat = tf.reshape(tensor, [-1]).numpy() if tensor.dtype == tf.string else None
    data = tensor.numpy().tobytes().hex() if flat is None else [item.hex() for item in flat]
    return [tensor.dtype.name, tensor.shape.as_list(), data]


def read_warmup(path: Path) -> dict[str, Any]:
    found = {}
    for record in tf.data.TFRecordDataset(str(path)):
        request = logs.PredictionLog.FromString(record.numpy()).predict_log.request
        found[f"{request.model_spec.name}/{request.model_spec.signature_name}"] = {
            name: described(parse(proto.SerializeToString()))
            for name, proto in request.inputs.items()
        }
    return found


def write_warmup(path: Path, tensors: dict[str, Any]) -> None:
    predict, classify, regress, multi = (logs.PredictionLog() for _ in range(4))
    for name, tensor in tensors.items():
        predict.predict_log.request.inputs[name].CopyFrom(tf.make_tensor_proto(tensor.numpy()))
    multi.multi_inference_log.request.tasks.add().model_spec.name = "demo"
    requests = classify.classify_log, regress.regress_log, multi.multi_inference_log
    for listing in (log.request.input.example_list_with_context for log in requests):
        listing.context.features.feature["q"].bytes_list.value.append(b"shared")
        for number in (1, -2):
            listing.examples.add().features.feature["n"].int64_list.value.append(number)
    with tf.io.TFRecordWriter(str(path), "GZIP") as writer:
        for log in (predict, classify, regress, multi):
            writer.write(log.SerializeToString())


def main(folder: Path) -> None:
    tensors = {path.stem: parse(path.read_bytes()) for path in folder.glob("*.pb")}
    for name, tensor in tensors.items():
        if "float8" not in name:  # serialize_tensor lacks kernels for them
            data = tf.io.serialize_tensor(tensor).numpy()
            (folder / f"{name}.serialize_tensor").write_bytes(data)
        proto = tf.make_tensor_proto(tensor.numpy())
        (folder / f"{name}.make_tensor_proto").write_bytes(proto.SerializeToString())
    write_warmup(folder / "theirs.gz", tensors)
    report = {
        "version": tf.__version__,
        "tensors": {name: described(tensor) for name, tensor in tensors.items()},
        "warmup": read_warmup(folder / "ours"),
    }
    (folder / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
