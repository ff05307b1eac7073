"""Memory that a caller shares with a worker on the same Linux host.

A segment is a memfd. It has no name in any file system, so a crash leaves nothing behind. Its
size is sealed, so no one can shrink it under a reader. It starts with a random secret, which the
caller sends with a request to prove that it owns the segment.
"""

import contextlib
import ctypes
import errno
import hmac
import mmap
import os
import secrets
import sys
import weakref
from typing import NamedTuple

import numpy as np

from tensorferry.wire.memory import Octets, address

if sys.platform == "linux":
    import fcntl

SWITCH = "TENSORFERRY_SHARED_MEMORY"  # "off" in a server's environment turns it off
SHARE_FROM_BYTES = 2**16  # below this, a socket is as fast

_NAME = "tensorferry"
_LINK = f"/memfd:{_NAME} (deleted)"
_SECRET_BYTES = 16
DATA_START = 64
_BLOCK_BYTES = 512
_MAP_FIXED = 0x10
_MAP_POPULATE = getattr(mmap, "MAP_POPULATE", 0x8000)  # named from Python 3.10
# Linux's own numbers. conda builds Python against an old C library, and so without their names.
_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_F_GET_SEALS = 1034
_F_SEAL_SHRINK = 2
_F_SEAL_GROW = 4


class Reference(NamedTuple):
    pid: int
    fd: int
    secret: str

    @property
    def path(self) -> str:
        return f"/proc/{self.pid}/fd/{self.fd}"


class Segment:
    """The caller's side. Raises OSError if the system has no memfds, or not enough memory."""

    def __init__(self, capacity: int, *, lazy: bool = False) -> None:
        if sys.platform != "linux":
            raise OSError(errno.ENOSYS, "it needs Linux")
        fd = _new_memfd()
        self._close_fd = weakref.finalize(self, os.close, fd)
        try:
            self._set_up(fd, capacity, lazy=lazy)
        except OSError:
            self._close_fd()
            raise

    def _set_up(self, fd: int, capacity: int, *, lazy: bool) -> None:
        os.fchmod(fd, 0o600)
        if lazy:
            os.ftruncate(fd, DATA_START + capacity)
        else:  # running out of memory on a later write would be a SIGBUS
            os.posix_fallocate(fd, 0, DATA_START + capacity)
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
        # mmap.mmap(fd) would keep a second descriptor open for as long as any result lives.
        self.mapping = mmap.mmap(-1, DATA_START + capacity, mmap.MAP_PRIVATE)
        _map_over(self.mapping, fd, mmap.MAP_SHARED | (0 if lazy else _MAP_POPULATE))
        self.mapping[:_SECRET_BYTES] = secret = secrets.token_bytes(_SECRET_BYTES)
        self.capacity = capacity
        self.reference = Reference(os.getpid(), fd, secret.hex())

    @property
    def data(self) -> memoryview:
        return memoryview(self.mapping)[DATA_START:]

    def close(self) -> None:
        """Free the segment at once, as a traceback may keep this object alive for a long time."""
        self._close_fd()
        with contextlib.suppress(BufferError):
            self.mapping.close()

    def make_private(self) -> None:
        """Keep the contents and the address, but let no later write leave this process.

        This closes the descriptor, so the segment can serve no other call.
        """
        if self._close_fd.detach():  # true in only one thread
            with contextlib.suppress(OSError, ValueError):  # the pool may just have closed it
                _map_over(self.mapping, self.reference.fd, mmap.MAP_PRIVATE)
            os.close(self.reference.fd)


class Attachment(NamedTuple):
    """The worker's side."""

    mapping: mmap.mmap
    inode: int


def attach(reference: Reference) -> Attachment:
    """Map a caller's segment. Raises OSError, without opening it, for anything else."""
    if sys.platform != "linux":
        raise OSError(errno.ENOSYS, "it needs Linux")
    # O_PATH pins the file without opening it, so it cannot be swapped after the check.
    pinned = os.open(reference.path, os.O_PATH | os.O_CLOEXEC)
    try:
        own_path = f"/proc/self/fd/{pinned}"
        if os.readlink(own_path) != _LINK:  # noqa: PTH115
            raise PermissionError("not a segment")
        fd = os.open(own_path, os.O_RDWR | os.O_CLOEXEC | os.O_NONBLOCK)
    finally:
        os.close(pinned)
    try:
        status = os.fstat(fd)
        sealed = fcntl.fcntl(fd, _F_GET_SEALS) & _F_SEAL_SHRINK
        secret = os.pread(fd, _SECRET_BYTES, 0).hex()
        quoted = reference.secret.encode(errors="replace")
        if not (
            sealed and status.st_size > DATA_START and hmac.compare_digest(secret.encode(), quoted)
        ):
            raise PermissionError("not this caller's segment")
        # Mapping every page at once is faster, but would allocate those that were never written.
        is_mostly_written = status.st_blocks * _BLOCK_BYTES > status.st_size // 2
        flags = mmap.MAP_SHARED | (_MAP_POPULATE if is_mostly_written else 0)
        return Attachment(mmap.mmap(fd, 0, flags), status.st_ino)
    finally:
        os.close(fd)


def can_attach(reference: Reference) -> bool:
    try:
        attach(reference).mapping.close()
    except (OSError, ValueError):
        return False
    return True


def data_of(mapping: mmap.mmap) -> Octets:
    """A new array over a segment's data. It lives exactly as long as anything made from it."""
    return np.frombuffer(mapping, np.uint8, offset=DATA_START)


def _new_memfd() -> int:
    """Through the C library, as conda's Python has no `os.memfd_create`."""
    libc = ctypes.CDLL(None, use_errno=True)
    if not hasattr(libc, "memfd_create"):
        raise OSError(errno.ENOSYS, "it needs glibc 2.27 or later")
    fd: int = libc.memfd_create(_NAME.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def _map_over(mapping: mmap.mmap, fd: int, flags: int) -> None:
    """Map the file over the mapping's address range. Closing the mapping then unmaps the file."""
    memory = np.frombuffer(mapping, np.uint8)  # so that no other thread can close it meanwhile
    start = ctypes.c_void_p(address(memory))
    size = ctypes.c_size_t(len(mapping))
    access = mmap.PROT_READ | mmap.PROT_WRITE
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mmap(start, size, access, flags | _MAP_FIXED, fd, ctypes.c_long(0)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
