"""What feeds a runner: each host turns its own traffic into requests."""
