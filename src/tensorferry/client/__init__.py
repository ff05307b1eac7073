"""Runs inside the caller. Never imports TorchServe."""
