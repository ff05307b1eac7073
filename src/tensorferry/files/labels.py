"""Reads index_to_name.json, in each layout that TorchServe takes and any Unicode encoding."""

from pathlib import Path
from typing import Any

from tensorferry.errors import DecodeError
from tensorferry.files.disk import opened, read_whole, unicode_text
from tensorferry.interop.bounds import shown
from tensorferry.interop.json_text import load_json

_OLD_FORM = "object_type_names"


def read_labels(path: Path) -> dict[str, str]:
    with opened(path) as file:
        labels = load_json(unicode_text(read_whole(file)).encode())
        for key, item in labels.items() if isinstance(labels, dict) else ():
            if key.strip().lower() == _OLD_FORM and isinstance(item, list):
                labels = item
        if not isinstance(labels, (dict, list)):
            raise DecodeError(f'expected labels such as {{"0": "cat"}}, got {shown(labels)}')
        pairs = labels.items() if isinstance(labels, dict) else enumerate(labels)
        mapping = {str(key).strip(): _label(key, item) for key, item in pairs}
        if len(mapping) < len(labels):
            raise DecodeError("expected each class once, got keys that differ only in spaces")
        return mapping


def _label(key: object, item: Any) -> str:
    label = item[-1] if isinstance(item, list) and item else item  # ["n01440764", "tench"]
    if not isinstance(label, str):
        raise DecodeError(
            f"expected a name for class {shown(key)}, got {shown(item)}; "
            'write the number first and the name in quotation marks, as in {"0": "cat"}'
        )
    return label
