"""What a handler needs inside a worker of stock TorchServe."""
