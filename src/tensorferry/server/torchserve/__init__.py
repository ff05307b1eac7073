"""Starts TorchServe, replaces the workers that it loses, and stops it."""
