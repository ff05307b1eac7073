"""pip's requirements files, and whether this environment meets them."""

from __future__ import annotations

import importlib.metadata
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from tensorferry.errors import DecodeError, printable, quoted
from tensorferry.files import disk
from tensorferry.interop.bounds import within

_COMMENT = re.compile(r"(^|\s)#.*")
_OPTION = re.compile(r"(--[\w-]+|-\w)[\s=]*(.*)")
_REMOTE = re.compile(r"(?!(\w+\+)?file:)[\w+]+://|\$\{\w+\}")  # pip expands ${VARIABLES}
_PATH = re.compile(r"[.~/\\]|[A-Za-z]:[\\/]|file:|[^\s;@]*([/\\]|\.(whl|zip|tar\.gz)(\[|\s|;|$))")
_PLACES = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links")
_OTHER_OPTIONS = (
    "--no-index",
    "--pre",
    "--prefer-binary",
    "--require-hashes",
    "--no-binary",
    "--only-binary",
    "--trusted-host",
    "--use-feature",
)
_NOT_ON_THE_SERVER = (
    "which a server will not have. Name a package on an index, or give your own code as an "
    "extra file (--extra-file)"
)


def read_requirements(path: Path, parents: tuple[Path, ...] = ()) -> list[str]:
    """Its lines, with those of the files that it includes, so that they can travel as one file."""
    if path.resolve() in parents:
        raise DecodeError(f"{printable(str(path))} includes itself")
    kept = []
    with disk.opened(path) as file:
        for number, line in _lines(disk.read_whole(file)):
            with within(f"line {number}"):
                option = _OPTION.fullmatch(line)
                if option and option[1] in ("-r", "--requirement"):
                    if _REMOTE.match(name := option[2].strip("\"'")):
                        raise DecodeError(f"download {quoted(name, 200)}, and include that file")
                    included = path.parent / name.replace("\\", "/")
                    kept += read_requirements(included, (*parents, path.resolve()))
                else:
                    _check_option(*option.groups()) if option else _parse(line)
                    kept.append(line)
    return kept


def requirements_in(data: bytes) -> tuple[list[Requirement], list[str]]:
    """Of an archive's file: the packages, and the lines that may name others, as a path does."""
    packages, unread = [], []
    for _, line in _lines(data):
        option = _OPTION.fullmatch(line)
        if option and option[1] in (*_PLACES, *_OTHER_OPTIONS):
            continue
        try:
            packages.append(_parse(line))
        except DecodeError:
            unread.append(line)
    return packages, unread


def unmet(requirements: Iterable[Requirement], extra: str = "") -> list[str]:
    """What is missing here, or of another version. One from a URL only has to be installed."""
    problems = []
    for wanted in requirements:
        if wanted.marker and not wanted.marker.evaluate({"extra": extra}):
            continue
        try:
            found = importlib.metadata.distribution(wanted.name)
        except importlib.metadata.PackageNotFoundError:
            problems.append(f"{wanted.name}{wanted.specifier} is not installed")
            continue
        if wanted.specifier and not wanted.specifier.contains(found.version, prereleases=True):
            problems.append(f"{wanted.name}{wanted.specifier} is installed as {found.version}")
        for name in sorted(wanted.extras) if not extra else ():
            optional = [Requirement(text) for text in found.requires or () if "extra" in text]
            problems += [f"{text}, for {wanted.name}[{name}]" for text in unmet(optional, name)]
    return list(dict.fromkeys(problems))


def _lines(data: bytes) -> Iterator[tuple[int, str]]:
    """Joined and without comments, each with the number of its first line."""
    pending, first = "", 1
    for number, line in enumerate([*disk.unicode_text(data).split("\n"), ""], 1):
        if line.endswith("\\") and not line.lstrip().startswith("#"):
            pending += line[:-1]
            continue
        if whole := " ".join(_COMMENT.sub("", pending + _COMMENT.sub("", line)).split()):
            yield first, whole
        pending, first = "", number + 1


def _check_option(name: str, value: str) -> None:
    if name in ("-e", "--editable"):
        raise DecodeError(f"{quoted(value, 200)} is an editable checkout, {_NOT_ON_THE_SERVER}")
    if name in ("-c", "--constraint"):
        raise DecodeError("an archive holds no constraints; put the versions in the requirements")
    if name not in (*_PLACES, *_OTHER_OPTIONS):
        raise DecodeError(f"a requirements file has no option {quoted(name)}")
    if name in _PLACES and not _REMOTE.match(value.strip("\"'")):
        raise DecodeError(f"{quoted(value, 200)} is a local path, {_NOT_ON_THE_SERVER}")


def _parse(line: str) -> Requirement:
    text = line.partition(" --")[0]  # such as --hash, which is pip's to check
    if _REMOTE.match(text):
        raise DecodeError("a URL needs its package's name; write it as NAME @ URL")
    try:
        requirement = None if _PATH.match(text) else Requirement(text)
    except InvalidRequirement:
        raise DecodeError(
            f"expected a requirement such as numpy>=1.26, got {quoted(text, 200)}"
        ) from None
    if requirement is None or (requirement.url and not _REMOTE.match(requirement.url)):
        raise DecodeError(f"{quoted(text, 200)} is a local path, {_NOT_ON_THE_SERVER}")
    return requirement
