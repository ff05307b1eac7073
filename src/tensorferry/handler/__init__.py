"""Runs inside a TorchServe worker. Imports only what a stock server has."""
