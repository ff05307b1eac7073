"""The worker's own socket, which callers use in place of TorchServe's frontend."""
