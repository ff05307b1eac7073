"""Starts, changes and stops a server. The settings files here are links to the project root's."""
