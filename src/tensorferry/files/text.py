"""Bytes as text, however an editor, a spreadsheet or PowerShell saved them. It needs no torch."""

import codecs
import re

from tensorferry.errors import DecodeError

_MARKS = {  # in order: UTF-32's mark starts with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_UNMARKED = {rb"(?:[\t-~]\0){2}": "utf-16-le", rb"(?:\0[\t-~]){2}": "utf-16-be"}
_CONTROL = re.compile(r"[\0-\x08\x0e-\x1a\x1c-\x1f]")
_HEAD_BYTES = 2**16


def decode_text(data: bytes, *, only_ascii_matters: bool = False) -> str:
    """The text with no byte-order mark, and with lines that end in \\n.

    Nothing tells one old code page from another, so these are refused if their letters matter.
    """
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if only_ascii_matters and encoding == "utf-8":
            return _plain(data.removeprefix(codecs.BOM_UTF8).decode("cp1252", "replace"))
        line = _plain(data[: error.start].decode(encoding)).count("\n") + 1
        raise DecodeError(
            f"line {line:,}: expected {encoding[:6].upper()} text, got the byte "
            f"0x{data[error.start]:02x}; save the file as UTF-8"
        ) from None
    return _plain(text)


def text_at_start(data: bytes) -> str:
    """Enough of the text to tell its format by. Empty if the bytes are not text."""
    text = _plain(data[:_HEAD_BYTES].decode(_encoding(data), "replace"))
    return "" if _CONTROL.search(text.rstrip("\x1a")) else text


def narrowed(data: bytes) -> bytes:
    """UTF-16 or UTF-32 as UTF-8. Anything else is left alone, as bytes may follow its text."""
    return data if _encoding(data) == "utf-8" else decode_text(data).encode()


def _encoding(data: bytes) -> str:
    marked = (name for mark, name in _MARKS.items() if data.startswith(mark))
    unmarked = (name for pattern, name in _UNMARKED.items() if re.match(pattern, data))
    return next(marked, None) or next(unmarked, "utf-8")


def _plain(text: str) -> str:
    # \r\r\n is what Python's csv module writes on Windows, and Ctrl-Z ends a file from `copy`.
    text = text.lstrip("\ufeff").removesuffix("\x1a")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
