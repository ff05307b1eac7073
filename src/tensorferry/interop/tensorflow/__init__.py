"""TensorFlow's TensorProto."""
