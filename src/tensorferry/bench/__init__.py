"""`tensorferry bench`. To measure a running server, it needs only NumPy and gRPC."""
