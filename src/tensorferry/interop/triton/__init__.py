"""The Open Inference Protocol over HTTP, as Triton's client and curl speak it."""
