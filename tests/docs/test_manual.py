"""What every page has to keep to. No example runs here."""

import ast
import re
import shlex

import pytest

from tensorferry.engines.settings import CLIENT_CA, SESSION_LIMITS
from tests.docs.follow import blocks
from tests.paths import ROOT
from tests.test_public_api import flags

FILES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "client" / "README.md"]
PAGES = sorted(str(file.relative_to(ROOT)) for file in FILES)
RUN = ("python", "sh")
DATA = ("text", "json", "http")

each_page = pytest.mark.parametrize("page", PAGES)


def text_of(page):
    return (ROOT / page).read_text()


def constants(tree):
    return [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]


@pytest.fixture(scope="module")
def followed():
    """What the tests in this folder give `follow` as its first argument."""
    trees = (ast.parse(file.read_text()) for file in ROOT.glob("tests/docs/test_*.py"))
    calls = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call))
    follows = (call for call in calls if ast.unparse(call.func).endswith("follow"))
    return {page for call in follows for page in constants(call.args[0])}


@pytest.fixture(scope="module")
def source_texts():
    trees = (ast.parse(file.read_text()) for file in ROOT.glob("src/**/*.py"))
    return "\n".join(str(value) for tree in trees for value in constants(tree))


@each_page
def test_each_block_is_run_by_a_test_or_is_data_or_says_why_not(page, followed):
    assert 2 * len(blocks(page)) == len(re.findall(r"(?m)^ *```", text_of(page)))
    for block in blocks(page):
        if block.excuse.startswith("tested by "):
            assert page in text_of(block.excuse.removeprefix("tested by "))
        elif not block.excuse and block.language not in DATA:
            assert block.file or block.language in RUN, block.code
            assert page in followed


@each_page
def test_flags_exist(page):
    script = "".join(block.code for block in blocks(page) if block.language == "sh")
    lines = re.findall(r"(?m)^ *(?:\w+=\S* )*tensorferry (.*)", script.replace("\\\n", ""))
    lines += re.findall(r"`tensorferry ([a-z][^`]*)`", text_of(page))
    for name, *words in (shlex.split(line, comments=True) for line in lines):
        used = {word.partition("=")[0] for word in words if word.startswith("--")}
        known = [line.split() for line in flags() if line.startswith(f"tensorferry {name} ")]
        assert known, name
        assert used <= {"--help", *(flag for line in known for flag in line)}


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```|`[^`\n]*`", "x", text_of(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", prose):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists()
        if anchor:
            outside_blocks = re.sub(r"(?ms)^```.*?^```", "", target.read_text())
            headings = re.findall(r"(?m)^#+ (.*)", outside_blocks.lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_source_names_only_pages_that_exist(source_texts):
    assert {*re.findall(r"\bdocs/[\w/-]+\.md", source_texts)} - {*PAGES} == set()


def test_the_manual_has_every_flag_variable_and_setting_of_our_own(source_texts):
    manual = "".join(text_of(page) for page in PAGES if page.startswith("docs/"))
    names = {*re.findall(r"--[\w-]+", " ".join(flags())), CLIENT_CA, *SESSION_LIMITS}
    names |= {*re.findall(r"TENSORFERRY_\w+", source_texts)}
    assert names - {*re.findall(r"[\w-]+", manual)} == set()


def test_troubleshooting_quotes_errors_that_exist(source_texts):
    page = text_of("docs/troubleshooting.md").partition("## From tensorferry")[2]
    quotes = re.findall(r"(?m)^\| `([^`]*)`", page)
    assert len(quotes) > 10
    assert [quote for quote in quotes if quote not in source_texts] == []
