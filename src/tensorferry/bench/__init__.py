"""`tensorferry bench`. To load a running server, it needs only NumPy and gRPC."""
