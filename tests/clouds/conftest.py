import pytest

from benchmarks.archiver import archive
from tests.paths import TEST_HANDLERS


@pytest.fixture(scope="session")
def affine(tmp_path_factory):
    """An archive, alone in its folder."""
    return archive(tmp_path_factory.mktemp("affine"), "affine", TEST_HANDLERS / "affine.py")
