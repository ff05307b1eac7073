import pytest

FENCE = "```"


def page_of(folder, *blocks):
    page = folder / "page.md"
    page.write_text("".join(f"{FENCE}{language}\n{code}\n{FENCE}\n" for language, code in blocks))
    return page


def test_files_variables_and_output_pass_from_block_to_block(follow, tmp_path):
    page = page_of(
        tmp_path,
        ("python", "# numbers_here.py\nSIX = 6"),
        ("sh", "export SEVEN=$((three + 4)); echo set"),
        ("python", "import os, numbers_here\nprint(numbers_here.SIX * int(os.environ['SEVEN']))"),
    )
    said = follow(page, setup="three=3")
    assert (said("export"), said("import os")) == ("set\n", "42\n")


def test_a_page_cannot_use_the_names_of_the_one_before(follow, tmp_path):
    page = page_of(tmp_path, ("python", "print('six' in globals())\nsix = 6"))
    said = follow([page, page])
    assert [printed for code, printed in said if "six" in code] == ["False\n"] * 2


@pytest.mark.parametrize(
    "block", [("sh", "false\ntrue"), ("python", "1 / 0"), ("sh", "tensorferry serve absent.mar")]
)
def test_an_example_that_fails_fails_its_page(follow, tmp_path, block):
    with pytest.raises(AssertionError, match=r"a command failed|ZeroDivisionError"):
        follow(page_of(tmp_path, block))
