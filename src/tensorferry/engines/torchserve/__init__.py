"""Starts and stops stock TorchServe."""
