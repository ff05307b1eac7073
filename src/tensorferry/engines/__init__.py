"""Starts, changes and stops a server.

`launch.py` picks an engine, `native/`, `torchserve/` or `ray/`, whose `launcher.py` starts it and
returns the `Server` of `server.py`. `manage/` changes a server that is running. The other modules
are shared by all of these. config.properties and log4j2.xml are links to the project's own.
"""
