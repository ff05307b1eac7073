"""The engine for Ray Serve. Ray places and scales the replicas, but a call does not pass it.

The native server's front runs on each node (`node`), and has its own `link` to each `replica`. The
application's `frontend` keeps the fronts running and informed (`supervisor`). It also takes the
calls of Ray's own proxies.
"""
