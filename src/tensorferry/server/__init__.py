"""Starts and stops stock TorchServe. The settings files here are links to the project root's."""
