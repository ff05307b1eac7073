"""Starts, changes and stops a server.

`launch.py` picks an engine, `native.py`, `torchserve/` or `ray/`, and returns the `Server` of
`base.py`. `manage/` changes a server that is running. The other modules are shared by all of these.
config.properties and log4j2.xml are links to the files in the project's root.
"""
