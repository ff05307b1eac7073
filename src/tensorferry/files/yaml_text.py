"""Parses hand-written YAML, and refuses what PyYAML would silently misread."""

from __future__ import annotations

import re
from typing import Any

import yaml

from tensorferry.errors import DecodeError, printable, quoted
from tensorferry.files.disk import check_expanded_size, unicode_text

_AMBIGUOUS_NUMBERS = {
    r"[-+]?\d[\d.]*,\d+": "write decimals with a point, and no thousands separator",
    r"[-+]?0\d+": "YAML may read a leading 0 as octal, so leave it out",
    r"\d+(:[0-5]?\d)+": "YAML reads that in base 60, so write a plain number",
}
_ODD_SPACE = re.compile(r"^ *([\t\u00a0])|^[ \w-]*:(\u00a0)")


class _Loader(yaml.SafeLoader):
    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        node = super().compose_node(parent, index)
        if isinstance(node, yaml.MappingNode):
            _check_keys(node)
        elif isinstance(node, yaml.ScalarNode) and index is not None:  # a key has no index
            _check_number(node)
        return node


# 1e-3 is a number, as in YAML 1.2. To PyYAML it is text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def parse_yaml(data: bytes) -> Any:
    text = unicode_text(data)
    try:
        value = yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError) as error:
        raise DecodeError(f"not valid YAML: {_cause(text, error)}") from None
    check_expanded_size(value)
    return value


def _check_number(node: yaml.ScalarNode) -> None:
    for pattern, fix in _AMBIGUOUS_NUMBERS.items():
        if node.style is None and re.fullmatch(pattern, node.value):
            raise _error_at(
                node, f"{quoted(node.value)} is unclear; {fix}, or quote it if it is text"
            )


def _check_keys(mapping: yaml.Node) -> None:
    lines: dict[str, int] = {}
    for key, item in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            continue
        if key.value in lines:
            first = lines[key.value]
            raise _error_at(
                key, f"{quoted(key.value)} is set on line {first} too; keep one of them"
            )
        lines[key.value] = key.start_mark.line + 1
        if key.value.startswith("\u00a0"):
            raise _error_at(
                key, "expected spaces as the indent, got a no-break space; type it again"
            )
        # {scale: 0,5} and {scale:5} each make a key with no value.
        if item.value == "" and item.style is None and re.search(r"^\d+$|:", key.value):
            raise _error_at(
                key,
                f"expected a value for {quoted(key.value)}, got none; write decimals with a "
                "point, and a space after a colon",
            )


def _error_at(node: yaml.Node, problem: str) -> DecodeError:
    return DecodeError(f"line {node.start_mark.line + 1}: {problem}")


def _cause(text: str, error: Exception) -> str:
    for number, line in enumerate(text.split("\n"), 1):
        if odd := _ODD_SPACE.match(line):
            got = "a tab" if odd[1] == "\t" else "a no-break space"
            return f"line {number}: expected a space, got {got}; replace it"
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        line = "".join(text.split("\n")[mark.line : mark.line + 1])
        return printable(f"line {mark.line + 1}, {quoted(line)}: {error.problem}")
    return printable(" ".join(str(error).split())[:300])
