"""The Open Inference Protocol, which Triton and KServe speak, over HTTP and gRPC."""
