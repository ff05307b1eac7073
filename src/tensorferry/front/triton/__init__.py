"""Triton's and KServe's protocols, each as a translation into calls to an engine."""
