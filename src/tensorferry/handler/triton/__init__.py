"""Answers Triton's HTTP client, and curl, in the Open Inference Protocol."""
