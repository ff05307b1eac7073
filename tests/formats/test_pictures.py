import io
import math

import numpy as np
import pytest
import torch
from PIL import Image

from tensorferry import EncodeError
from tensorferry.files.pictures import draw

IMAGE = torch.arange(90, dtype=torch.uint8).view(5, 6, 3)


def pixels(value):
    return np.array(Image.open(io.BytesIO(draw(value)[0])))


def test_an_image_keeps_its_pixels():
    first = IMAGE.movedim(-1, 0)
    for value in (IMAGE, first[None], first / 255, {"image": first, "score": torch.ones(1, 3)}):
        assert np.array_equal(pixels(value), IMAGE)
    for grey in (IMAGE[..., 0], IMAGE[None, ..., :1], first[None, :1]):
        assert np.array_equal(pixels(grey), IMAGE[..., 0])
    png = draw(IMAGE)[0]
    assert draw({"mask": png})[0] == png


def test_heatmaps_share_one_scale():
    maps = torch.zeros(1, 4, 5, 6, dtype=torch.bfloat16)
    maps[0, 3, 1, 2] = 8
    maps[0, 1, 0, 0] = 4
    maps[0, 0, 0, 0] = math.nan
    assert draw(maps)[1] == "4 heatmaps 6 by 5, from 0 (dark) to 8 (bright)"
    drawn = pixels(maps)
    light = drawn.sum(-1)
    assert drawn.shape == (11, 13, 3)
    assert light[7, 9] > light[0, 7] > light[1, 1]
    assert drawn[0, 0].tolist() == [0, 255, 255]
    assert pixels(torch.ones(5, 6)).shape == (5, 6, 3)


@pytest.mark.parametrize(
    ("value", "message"),
    [(torch.ones(1, 10), r"float32 \[1, 10\]; save it"), ({"a": IMAGE, "b": IMAGE}, "--pick")],
)
def test_what_is_no_one_picture_is_refused(value, message):
    with pytest.raises(EncodeError, match=message):
        draw(value)
