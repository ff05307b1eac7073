"""Whatever the bytes, a reader answers soon, with a value or with one of our errors."""

import contextlib
import gzip
import io
import random
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch

import tensorferry
from tensorferry import DecodeError, Error, TooLarge
from tensorferry.files import disk
from tensorferry.files.binary.tfrecord import read_records, write_records
from tensorferry.files.detect import Format, format_of
from tensorferry.files.readers import read_contents, read_file
from tensorferry.files.summary import summarize
from tests.formats.samples import (
    PARSERS,
    archive,
    good,
    predict_log,
    proto,
    sample,
    saved,
    written_by,
    zipped,
)

VALUE = {"x": torch.arange(6.0).reshape(2, 3).T, "y": (torch.ones(2).to(torch.uint16), b"\xff", 1)}
SEEDS = [
    *map(sample, good()),
    tensorferry.encode(VALUE),
    saved(VALUE),
    saved(VALUE, zipped=False),
    written_by(np.save, np.ones((2, 3), ">f4")),
    written_by(np.save, np.array([["é", "ab"]])),
    written_by(np.savez_compressed, x=np.ones(3), y=np.array([b"a"])),
    b"{'x': [[1.5, nan], [2, 3e30]], \"y\": [True, None, 'a']}",
    gzip.compress(b"[[1, 2], [3, 4]]", mtime=0),
    archive("a: &a [1, 2020-01-01]\nb: *a", **{"example-1.safetensors": tensorferry.encode(VALUE)}),
    b'Run 1\r\n;a;"b"\r\n0;1.234,5;nan\r\n\r\n1;-2e3;TRUE\r\n',
    "1,2\n3,4\n".encode("utf-16"),
    b"\xff\xd8\xff",
]
SPLICES = [b"\0", b"\xff" * 9 + b"\x01", b"-1", b"9" * 19, b"null", b"[]", b"{}", b'""', b"1.5"]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(data) + 1)
        other = rng.randrange(len(data) + 1)
        byte = bytes([rng.randrange(256)])
        piece = rng.choice([byte, byte, byte, b"", rng.choice(SPLICES), data[other : other + 8]])
        data[at : at + rng.choice([len(piece), len(piece), 0, 1, 5])] = piece
    return bytes(data)


def damaged(data, rng):
    """Half of the time with valid checksums, which would otherwise catch every mutation."""
    if rng.random() < 0.5 and format_of(data) is Format.WARMUP:
        return write_records(mutated(record, rng) for record in read_records(data))
    if rng.random() < 0.5 and data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as file:
            members = {name: file.read(name) for name in file.namelist()}
        name = rng.choice([next(iter(members)), rng.choice(list(members))])
        return zipped(members | {name: mutated(members[name], rng)})
    return mutated(data, rng)


@pytest.mark.filterwarnings("ignore:invalid escape sequence")  # in a damaged pickle or header
@pytest.mark.parametrize("name", PARSERS)
def test_mutations(name):
    rng = random.Random(0)
    refused = 0
    seeds = [data for data in SEEDS if name in ("any", format_of(data))]
    for _ in range(600):
        try:
            summarize(PARSERS[name](damaged(rng.choice(seeds), rng)))
        except Error as error:
            assert str(error).isprintable()  # noqa: PT017
            refused += 1
    assert refused or name == Format.MEDIA


def test_every_reader_on_every_other_format():
    read = 0
    for parse in PARSERS.values():
        for data in (*SEEDS, b""):
            with contextlib.suppress(Error):
                read += bool(parse(data).records)
    assert read >= 2 * len(SEEDS)


def npy_header(descr, shape):
    fields = {"descr": descr, "fortran_order": False, "shape": shape}
    return written_by(np.lib.format.write_array_header_1_0, fields)


def with_pickle(program):
    return zipped({"a/data.pkl": b"\x80\x02" + program + b"."})


def claiming(size):
    """An .npz whose directory lies about its member's size."""
    data = zipped({"x.npy": npy_header("u1", (2**25,)) + bytes(2**25)})
    at = data.rindex(b"PK\x01\x02") + 24
    return data[:at] + size.to_bytes(4, "little") + data[at + 4 :]


LAUGHS = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
DOUBLING = b")q\0" + b"h\0\x86q\0" * 50
BOMBS = {
    "a filled tensor": lambda: proto(1, [2**40]),
    "empty strings": lambda: proto(7, [2**40]),
    "a pickle's memo index": lambda: with_pickle(b"Nr\xff\xff\xff\x7fa"),
    "a pickle that doubles": lambda: with_pickle(DOUBLING),
    "npy lists": lambda: npy_header("S1", (2**40, 0)),
    "a large npz member": lambda: claiming(2**31 + 1),
    "an npz member that claims to be small": lambda: claiming(200),
    "bzip2": lambda: zipped({"x.npy": b""}, zipfile.ZIP_BZIP2),
    "an expanded tensor": lambda: saved(torch.ones(1).expand(2**40)),
    "a pickled bytearray": lambda: with_pickle(b"c__builtin__\nbytearray\nJ\xff\xff\xff\x7f\x85R"),
    "a bytearray's size": lambda: with_pickle(b"\x96" + (2**30).to_bytes(8, "little")),
    "a pickle that holds itself": lambda: with_pickle(b"]q\0h\0a"),
    "YAML aliases": lambda: archive(LAUGHS),
    "YAML that holds itself": lambda: archive("&a [*a]"),
    "deep lists": lambda: b"[" * 100_000,
}
OVER_A_MEBIBYTE = {
    "gzip": lambda: gzip.compress(b"0," * 2**20),
    "npz members that add up": lambda: written_by(np.savez_compressed, *[np.zeros(2**16)] * 3),
    "views that add up": lambda: saved([torch.ones(2**16)] * 5),
    "filled tensors that add up": lambda: write_records([predict_log(proto(4, [2**17]))] * 9),
    "a long key": lambda: b'{"' + b"k" * 2**10 + b'": [' + b"null," * 2**11 + b"1]}",
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_size_is_checked_before_it_is_allocated(name):
    data = BOMBS[name]()
    tracemalloc.start()
    try:
        with pytest.raises((TooLarge, DecodeError)):
            read_contents(data)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", OVER_A_MEBIBYTE)
def test_the_size_limit_holds_for_what_a_file_unpacks_to(name, monkeypatch):
    data = OVER_A_MEBIBYTE[name]()
    assert len(data) < 2**20
    monkeypatch.setattr(disk, "MAX_FILE_BYTES", 2**20)
    with pytest.raises(TooLarge, match="at most 1,048,576 bytes"):
        read_contents(data)


def test_an_npy_that_declares_more_than_it_has():
    with pytest.raises(DecodeError, match=r"expected a whole \.npy"):
        read_contents(npy_header("<f4", (2**40,)))


def test_a_huge_file_is_not_read(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(TooLarge, match="at most 2,147,483,648 bytes, got 2,147,483,649"):
        read_file(tmp_path / "huge")


def test_a_negative_offset_does_not_read_from_the_end_of_a_storage():
    torch.save(torch.arange(8.0)[4:6], file := io.BytesIO(), _use_new_zipfile_serialization=False)
    assert file.getvalue().count(b"QK\x04") == 1
    with pytest.raises(tensorferry.DecodeError, match="layout is malformed"):
        read_contents(file.getvalue().replace(b"QK\x04", b"QJ\xfa\xff\xff\xff"))


def test_a_utf16_table_that_is_cut_short_is_not_read_as_a_code_page():
    with pytest.raises(tensorferry.DecodeError, match="expected UTF-16 text"):
        read_contents("1,2\n3,4\n".encode("utf-16")[:-1], Format.TABLE)
