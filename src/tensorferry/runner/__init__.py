"""Runs one model: loading, checks, batching and warmup. It does not depend on any server."""
