"""`TensorHandler`, and the hosts that bring it calls: in a server's worker, or in `load`."""
