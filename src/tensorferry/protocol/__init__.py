"""What a client and a worker exchange besides values, as docs/protocol.md specifies."""
