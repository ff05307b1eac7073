"""A worker of the native server or of Ray: one handler in a process of its own."""
