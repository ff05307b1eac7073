"""Ends the processes that a handler started while `pack` was trying it."""

from contextlib import suppress

import psutil


def kill_descendants(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
