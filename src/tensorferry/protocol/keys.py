"""The inference key, as a server and a client read it. No error may contain a key."""

from __future__ import annotations

import json
import re

from tensorferry.errors import Unauthorized

VARIABLE = "TENSORFERRY_KEY"


def checked_key(key: object) -> str:
    if not isinstance(key, str) or not re.fullmatch(r"[!-~]+", key.strip()):
        raise Unauthorized("expected the token to be a str of printable ASCII without spaces")
    return key.strip()


def key_in(content: bytes) -> str:
    """The key in a key file, which holds either the key alone or the JSON that a server writes."""
    try:
        text = content.decode(json.detect_encoding(content)).strip()
        return checked_key(json.loads(text)["inference"]["key"] if text[:1] == "{" else text)
    except (ValueError, LookupError, TypeError, RecursionError, Unauthorized):
        raise Unauthorized(
            "is neither one key of printable ASCII without spaces, nor a key_file.json with an "
            '"inference" key'
        ) from None
