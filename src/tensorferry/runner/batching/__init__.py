"""Runs several requests in one forward pass, if checks show that no answer changes."""
