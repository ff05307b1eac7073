"""An output as a PNG: images as they are, and anything else as heatmaps side by side."""

from __future__ import annotations

import io
import math
from typing import Any

import numpy as np
import torch
from PIL import Image

from tensorferry.errors import EncodeError, quoted
from tensorferry.interop.leaves import named_leaves
from tensorferry.wire.signature import spec_of

_RAMP = np.array([(0, 0, 4), (87, 16, 110), (188, 55, 84), (249, 142, 9), (252, 255, 164)])
_NOT_FINITE_COLOUR = (0, 255, 255)
_GAP_GREY = 128
_MAX_ELEMENTS = 2**26


def draw(value: Any) -> tuple[bytes, str]:
    """A PNG with a pixel for each element, and a caption that gives its size and colour scale."""
    leaf = _drawable(value)
    if isinstance(leaf, bytes):
        return leaf, "as the model encoded it"
    if leaf.numel() > _MAX_ELEMENTS:
        raise EncodeError(
            f"expected at most {_MAX_ELEMENTS:,} values to draw, got {spec_of(leaf)}; "
            "send a smaller batch"
        )
    tiles = _tiles(leaf)
    if leaf.dtype is torch.uint8:
        pixels = tiles.numpy()
        noun = "image"
        scale = ""
    else:
        pixels, low, high = _coloured(tiles.double().numpy())
        noun = "heatmap" if tiles.shape[-1] == 1 else "image"
        scale = f", from {low:.6g} (dark) to {high:.6g} (bright)"
    grid = _grid(pixels)
    file = io.BytesIO()
    Image.fromarray(grid[..., 0] if grid.shape[-1] == 1 else grid).save(file, "PNG")
    count, height, width, _ = tiles.shape
    return file.getvalue(), f"{count:,} {noun}{'s' * (count > 1)} {width} by {height}{scale}"


def _drawable(value: Any) -> torch.Tensor | bytes:
    everything = list(named_leaves(value))
    found: list[tuple[str, torch.Tensor | bytes]] = [
        (name, leaf)
        for name, leaf in everything
        if (isinstance(leaf, bytes) and leaf.startswith(b"\x89PNG"))
        or (isinstance(leaf, torch.Tensor) and _has_area(leaf))
    ]
    if len(found) == 1:
        return found[0][1]
    got = ", ".join(f"{quoted(name)} {spec_of(leaf)}" for name, leaf in (found or everything)[:20])
    fix = "take one with --pick" if found else "save it in another format"
    raise EncodeError(f"expected one output with a height and a width to draw, got {got}; {fix}")


def _has_area(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and tensor.squeeze().ndim >= 2 and not tensor.is_complex()


def _tiles(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor reshaped to [tiles, height, width, channels]."""
    colours = (1, 3, 4) if tensor.dtype is torch.uint8 else (1, 3)
    if tensor.ndim > 2 and tensor.shape[-3] in colours and tensor.shape[-1] > 1:
        tensor = tensor.movedim(-3, -1)
    elif tensor.ndim == 2 or tensor.shape[-1] not in colours:
        tensor = tensor[..., None]
    return tensor.reshape(-1, *tensor.shape[-3:])


def _coloured(tiles: np.ndarray) -> tuple[np.ndarray, float, float]:
    """One scale for all tiles, so that they can be compared."""
    finite = np.isfinite(tiles)
    low, high = (tiles[finite].min(), tiles[finite].max()) if finite.any() else (0.0, 0.0)
    if tiles.shape[-1] == 3 and low >= 0 and high <= 1:
        low, high = 0.0, 1.0
    # Halved, as high - low can overflow float64.
    levels = (np.where(finite, tiles, low) / 2 - low / 2) / (high / 2 - low / 2 or 1)
    pixels = np.rint(levels * 255).astype(np.uint8)
    if tiles.shape[-1] == 1:
        stops = np.linspace(0, 255, len(_RAMP))
        palette = np.stack([np.interp(range(256), stops, channel) for channel in _RAMP.T], -1)
        pixels = palette.astype(np.uint8)[pixels[..., 0]]
    pixels[~finite.all(-1)] = _NOT_FINITE_COLOUR
    return pixels, float(low), float(high)


def _grid(tiles: np.ndarray) -> np.ndarray:
    count, height, width, channels = tiles.shape
    across = math.ceil(math.sqrt(count))
    down = math.ceil(count / across)
    cells = np.full((down * across, height + 1, width + 1, channels), _GAP_GREY, np.uint8)
    cells[:count, :height, :width] = tiles
    rows = cells.reshape(down, across, *cells.shape[1:]).swapaxes(1, 2)
    return rows.reshape(down * (height + 1), across * (width + 1), channels)[:-1, :-1]
