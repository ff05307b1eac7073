"""The hosts. Each turns its own traffic into requests for a runner."""
