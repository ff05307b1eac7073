import functools
import shutil

import pytest

from tests.docs import follow as follower


@pytest.fixture
def follow(tmp_path, pose_file):
    """Follows a page in `tmp_path`, where `model.pt` is the demo's model."""
    shutil.copy(pose_file, tmp_path / "model.pt")
    return functools.partial(follower.follow, folder=tmp_path)
