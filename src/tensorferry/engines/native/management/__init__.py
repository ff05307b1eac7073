"""TorchServe's management API, whichever protocol a request comes by."""
