"""Names the things that people send or get in place of a message."""

from __future__ import annotations

import re

from tensorferry.errors import quoted

_READ_SAVED = (
    "pickles are never read here, so have the sender use tensorferry.encode(value) "
    "in place of torch.save"
)
_SEND_FILE = "to send a file as it is, wrap its bytes with tensorferry.encode(file_bytes)"

_MAGIC = {
    rb"PK\x03\x04.{26,300}?data\.pkl": f"torch.save output; {_READ_SAVED}",
    rb"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": f"torch.save output in the legacy format; {_READ_SAVED}",
    rb"PK\x03\x04.{26,300}?\.npy": "a NumPy .npz file; read it with numpy.load, and encode that",
    rb"PK\x03\x04": f"a zip file; {_SEND_FILE}",
    rb"\x93NUMPY": "a NumPy .npy file; read it with numpy.load, and encode the array",
    rb"\xff\xd8\xff": f"a JPEG image; {_SEND_FILE}",
    rb"\x89PNG": f"a PNG image; {_SEND_FILE}",
    rb"\x1f\x8b\x08": "gzip data; inflate it first",
    rb"\x80(?:[\x04\x05]\x95|[\x02\x03][]}(c][^\x00])": "a pickle, which is never read here",
}

# A dtype; then a shape that opens with an axis, or an empty shape or none, and then the values.
_TENSOR_PROTO = re.compile(
    rb"\x08[\x01-\x28](?:\x12(?:[\x02-\x7f]|[\x80-\xff][\x01-\x7f])[\x12\x18]"
    rb"|\x12\x00(?:[\x18\x20-\x92]|\Z)|[\x22\x2a\x32\x3a\x42\x4a\x52\x5a\x62\x6a\x82\x8a])"
)


def looks_like_tensor_proto(data: memoryview) -> bool:
    """Whether the bytes start as a TensorProto does. Never true of a message or of JSON."""
    # A message can start so too, but then its header's length has zeros in these five bytes.
    return _TENSOR_PROTO.match(data) is not None and bytes(data[3:8]) != bytes(5)


def identify(data: memoryview) -> str | None:
    """What the bytes seem to be and what to do about it, if they are a known kind."""
    head = bytes(data[:512])
    for magic, description in _MAGIC.items():
        if re.match(magic, head, re.DOTALL):
            return description
    if looks_like_tensor_proto(data):
        return "a TensorFlow TensorProto; tensorferry convert makes a message of it"

    text = head.decode("utf-8-sig", errors="replace").strip()
    # The cut at 512 bytes can split one character, but no more.
    if not text or "\ufffd" in text.rstrip("\ufffd") or not "".join(text.split()).isprintable():
        return None
    sample = quoted(" ".join(text.split()), 120)
    if re.match(r'\{\s*"error"\s*:', text):
        return f"an error reply: {sample}"
    if re.match(r'\{\s*["}]|[\[(]\s*[-\d\[\](){"\'tfnNTF]|tensor\(|array\(', text):
        return (
            f"JSON or list text ({sample}); have the sender use tensorferry.encode(value) "
            "in place of tolist()"
        )
    return f"text ({sample})" if len(data) >= 8 else None
