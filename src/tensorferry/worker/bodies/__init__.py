"""Reads the bodies of callers other than our client, and writes their replies."""
