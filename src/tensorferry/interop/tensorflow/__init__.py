"""TensorFlow's TensorProto, and TF Serving's warmup requests."""
