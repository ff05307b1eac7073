"""Changes or inspects a running TorchServe: deploy, rollback, scale, remove, status and reload."""
