"""pip's requirements files, and whether this environment meets them."""

from __future__ import annotations

import importlib.metadata
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from packaging.requirements import Requirement

from tensorferry.errors import DecodeError, printable, quoted
from tensorferry.files import disk
from tensorferry.interop.bounds import within

_COMMENT = re.compile(r"(^|\s)#.*")
_OPTION = re.compile(r"(--[\w-]+|-\w)[\s=]*(.*)")
_REMOTE = re.compile(r"(?!(\w+\+)?file:)[\w+]+://|\$\{\w+\}")  # pip expands ${VARIABLES}
_PATH = re.compile(r"[.~/\\]|[A-Za-z]:[\\/]|file:|[^\s;@]*([/\\]|\.(whl|zip|tar\.gz)(\[|\s|;|$))")
_EGG = re.compile(r"(?<=[#&])egg=([\w.-]+(?:\[[\w,.-]*\])?)[^&\s;]*&?")
_WHEEL = re.compile(r"/([\w.]+)-[^/#?]+\.whl(?:[#?]|$)")
_CONDA_BUILD = re.compile(r"file:.*/work([/#]|$)")
_INDEX_OPTIONS = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links")
_EDITABLE = ("-e", "--editable")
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
    """The file's lines, with each `-r` include expanded, so that an archive needs one file."""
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
                elif option and option[1] not in _EDITABLE:
                    _check_option(*option.groups())
                    kept.append(line)
                elif option and not _REMOTE.match(option[2]):
                    place = quoted(option[2], 200)
                    raise DecodeError(f"{place} is an editable checkout, {_NOT_ON_THE_SERVER}")
                else:  # -e is dropped, or pip would install from a clone in a temporary folder
                    kept.append(_with_name(option[2] if option else line))
                    _parse(kept[-1])
    return kept


def requirements_in(data: bytes) -> tuple[list[Requirement], list[str]]:
    """The packages in an archive's requirements file, and the lines that could not be parsed.

    Such a line, for example a local path, may still install a package.
    """
    packages = []
    unread = []
    for _, line in _lines(data):
        option = _OPTION.fullmatch(line)
        if option and option[1] in (*_INDEX_OPTIONS, *_OTHER_OPTIONS):
            continue
        try:
            packages.append(_parse(_with_name(line)))
        except DecodeError:
            unread.append(line)
    return packages, unread


def unmet(requirements: Iterable[Requirement]) -> list[str]:
    """Describe each package that is missing or has the wrong version. A URL has no version."""
    problems = []
    seen = set()
    pending = [(wanted, "") for wanted in requirements if _applies(wanted, "")][::-1]
    while pending:
        wanted, why = pending.pop()
        try:
            found = importlib.metadata.distribution(wanted.name)
        except importlib.metadata.PackageNotFoundError:
            problems.append(f"{wanted.name}{wanted.specifier} is not installed{why}")
            continue
        if wanted.specifier and not wanted.specifier.contains(found.version, prereleases=True):
            problems.append(f"{wanted.name}{wanted.specifier} is installed as {found.version}{why}")
        for extra in sorted(wanted.extras, reverse=True):
            if (label := f"{wanted.name}[{extra}]") not in seen:  # extras may include each other
                seen.add(label)
                parts = [*_requirements_of_extra(found, extra)][::-1]
                pending += [(part, why or f", for {label}") for part in parts]
    return list(dict.fromkeys(problems))


def _applies(wanted: Requirement, extra: str) -> bool:
    return not wanted.marker or wanted.marker.evaluate({"extra": extra})


def _requirements_of_extra(
    package: importlib.metadata.Distribution, extra: str
) -> Iterator[Requirement]:
    for text in package.requires or ():
        with suppress(ValueError, LookupError):  # older packages have lines such as torch>=1.9.*
            if _applies(part := Requirement(text), extra) and not _applies(part, ""):
                yield part


def _lines(data: bytes) -> Iterator[tuple[int, str]]:
    """Each logical line, with continuations joined and comments removed, and its line number."""
    pending = ""
    first = 1
    for number, line in enumerate([*disk.unicode_text(data).split("\n"), ""], 1):
        if line.endswith("\\") and not line.lstrip().startswith("#"):
            pending += line[:-1]
            continue
        if whole := " ".join(_COMMENT.sub("", pending + _COMMENT.sub("", line)).split()):
            yield first, whole
        pending = ""
        first = number + 1


def _check_option(name: str, value: str) -> None:
    if name in ("-c", "--constraint"):
        raise DecodeError("an archive holds no constraints; put the versions in the requirements")
    if name not in (*_INDEX_OPTIONS, *_OTHER_OPTIONS):
        raise DecodeError(f"a requirements file has no option {quoted(name)}")
    if name in _INDEX_OPTIONS and not _REMOTE.match(value.strip("\"'")):
        raise DecodeError(f"{quoted(value, 200)} is a local path, {_NOT_ON_THE_SERVER}")


def _with_name(line: str) -> str:
    """Rewrite a bare URL as NAME @ URL, if `#egg=` or a wheel's file name gives the name."""
    url, rest = re.findall(r"([^\s;]*)(.*)", line)[0]
    found = _REMOTE.match(url) and (_EGG.search(url) or _WHEEL.search(url))
    named = f"{found[1]} @ {_EGG.sub('', url).rstrip('#&')}{rest}" if found else line
    return re.sub(r"(@ ?\S+); ", r"\1 ; ", named)  # packaging needs a space here; pip does not


def _parse(line: str) -> Requirement:
    text = line.partition(" --")[0]  # options such as --hash are left for pip to check
    if _REMOTE.match(text):
        raise DecodeError("a URL needs its package's name; write it as NAME @ URL")
    try:
        requirement = None if _PATH.match(text) else Requirement(text)
        if requirement:
            _applies(requirement, "")  # some markers parse, but cannot be evaluated
    except (ValueError, LookupError):
        raise DecodeError(
            f"expected a requirement such as numpy>=1.26, got {quoted(text, 200)}"
        ) from None
    if requirement and _CONDA_BUILD.match(requirement.url or ""):
        raise DecodeError(
            f"{quoted(text, 200)} is a local path. pip freeze writes these for conda's packages; "
            "use pip list --format=freeze"
        )
    if requirement is None or (requirement.url and not _REMOTE.match(requirement.url)):
        raise DecodeError(f"{quoted(text, 200)} is a local path, {_NOT_ON_THE_SERVER}")
    return requirement
