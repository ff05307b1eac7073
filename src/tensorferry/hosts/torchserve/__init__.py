"""A TorchServe worker as a host, with every workaround of TorchServe."""
