"""Lets a test see what a model did while it started, although the runner undoes all of that."""

import atexit
import weakref


def unseen(container):
    """A copy of the container, behind a proxy that the runner does not look into."""
    copy = type("Unseen", (type(container),), {})(container)
    atexit.register(len, copy)  # which keeps it alive
    return weakref.proxy(copy)
