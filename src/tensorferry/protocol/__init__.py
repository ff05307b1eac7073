"""What a client and a worker say around a message, as docs/protocol.md specifies."""
