"""The engine for Ray Serve. A call goes from Ray's proxy to `frontend`, and on to a `replica`."""
