import fcntl
import os
import select

import pytest

from tensorferry.protocol import segments
from tensorferry.protocol.segments import Reference, Segment, attach, data_of


def test_both_sides_see_the_same_memory():
    segment = Segment(100)
    data_of(attach(segment.reference).mapping)[:] = 7
    assert data_of(segment.mapping).tolist() == [7] * 100


def test_it_works_in_a_python_built_as_condas_is(monkeypatch):
    for module in (os, fcntl):
        for name in dir(module):
            if name.startswith(("memfd", "MFD_")) or "SEAL" in name:
                monkeypatch.delattr(module, name)
    segment = Segment(100)
    assert not os.get_inheritable(segment.reference.fd)
    assert len(data_of(attach(segment.reference).mapping)) == 100


def test_a_segment_cannot_be_shrunk_and_has_its_pages_already():
    segment = Segment(2**20)
    assert os.fstat(segment.reference.fd).st_blocks * 512 >= 2**20
    with pytest.raises(PermissionError):
        os.ftruncate(segment.reference.fd, 0)


@pytest.mark.parametrize("secret", ["", "00" * 16, "é\ud800"])
def test_another_callers_segment_is_refused(secret):
    segment = Segment(100)
    with pytest.raises(PermissionError):
        attach(segment.reference._replace(secret=secret))


def test_only_a_sealed_segment_is_attached(tmp_path):
    secret = bytes(range(16))
    (tmp_path / "file").touch()
    for fd in (
        os.open(tmp_path / "file", os.O_RDWR),
        os.memfd_create("other", os.MFD_ALLOW_SEALING),
        os.memfd_create(segments._NAME, os.MFD_ALLOW_SEALING),
    ):
        os.write(fd, secret + bytes(1000))
        with pytest.raises(PermissionError):
            attach(Reference(os.getpid(), fd, secret.hex()))
        os.close(fd)


def test_what_is_no_segment_is_not_even_opened(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    fd = os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK)
    with pytest.raises(PermissionError):
        attach(Reference(os.getpid(), fd, ""))
    # Had a writer opened and closed it, it would now read as ended.
    assert select.select([fd], [], [], 0)[0] == []
    os.close(fd)
