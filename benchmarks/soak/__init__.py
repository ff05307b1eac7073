"""A long run with faults. `make soak` runs it."""
