"""One model: loading, checks, batching and warmup. Knows no server."""
