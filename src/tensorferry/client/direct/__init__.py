"""The transport over a worker's own socket, and the leases that permit it."""
