"""Turns what people call an image into one picture, for `run.log_image`."""

import io
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

Pixels = NDArray[Any]  # height, width, channels

_CHANNELS = (1, 3, 4)  # grey, RGB and RGBA
_NON_FINITE_COLOUR = (255, 0, 255, 255)
_OVERSHOOT = 0.05  # a model's output may lie a little outside its range
_GAP = 2  # pixels between the images of a grid
_TAKES = "log_image takes a tensor or array of shape HW, CHW or HWC, a batch or list of them, a PIL image or a figure"


def as_picture(image: Any) -> Image.Image:
    """Several images become a grid, on one scale."""
    images = _images(image)
    if not images:
        raise ValueError(f"{_TAKES}, not an empty list")
    black, white = _scale([pixels for pixels in images if pixels.dtype != np.uint8])
    pictures = [_picture(pixels, black, white) for pixels in images]
    return pictures[0] if len(pictures) == 1 else _grid(pictures)


def _images(value: Any) -> list[Pixels]:
    if isinstance(value, list | tuple):
        return [pixels for item in value for pixels in _images(item)]
    if hasattr(value, "savefig"):
        buffer = io.BytesIO()
        value.savefig(buffer, format="png")
        value = Image.open(buffer)
    if isinstance(value, Image.Image):
        if value.mode.startswith(("I", "F")):  # more than 8 bits, which converting would clip
            return [np.asarray(value)[..., None]]
        return [np.asarray(value.convert("RGBA" if value.has_transparency_data else "RGB"))]
    if isinstance(value, torch.Tensor):
        tensor = value.detach().cpu()
        return _split((tensor.float() if tensor.is_floating_point() else tensor).numpy(), channel_axes=(-3, -1))
    if isinstance(value, np.ndarray):
        return _split(value, channel_axes=(-1, -3))
    raise TypeError(f"{_TAKES}, not {type(value).__name__}")


def _split(array: NDArray[Any], channel_axes: tuple[int, int]) -> list[Pixels]:
    """Where two axes could be the channels, the first of `channel_axes` is."""
    if array.dtype.kind not in "buif":
        raise TypeError(f"{_TAKES}, not values of type {array.dtype}")
    if array.size and array.ndim in (3, 4):
        for axis in channel_axes:
            if array.shape[axis] in _CHANNELS:
                array = np.moveaxis(array, axis, -1)
                return list(array) if array.ndim == 4 else [array]
    if array.size and array.ndim in (2, 3):
        return list(array.reshape(-1, *array.shape[-2:], 1))
    raise ValueError(f"{_TAKES}, not the shape {array.shape}; an image has 1, 3 or 4 channels")


def _scale(images: list[Pixels]) -> tuple[float, float]:
    """The values to draw as black and white."""
    finite = [values for pixels in images if (values := pixels[np.isfinite(pixels)]).size]
    low = min((float(values.min()) for values in finite), default=0.0)
    high = max((float(values.max()) for values in finite), default=1.0)
    for black in (0.0, -1.0):
        if low >= black - _OVERSHOOT and high <= 1 + _OVERSHOOT:
            return black, 1.0
    return min(low, 0.0), max(high, 0.0)


def _picture(pixels: Pixels, black: float, white: float) -> Image.Image:
    if pixels.shape[2] == 1:
        pixels = pixels.repeat(3, axis=2)
    if pixels.dtype != np.uint8:
        broken = ~np.isfinite(pixels).all(axis=2)
        levels = np.nan_to_num((pixels.astype(np.float64) - black) / (white - black)).clip(0, 1)
        pixels = (levels * 255).round().astype(np.uint8)
        pixels[broken] = _NON_FINITE_COLOUR[: pixels.shape[2]]
    return Image.fromarray(np.ascontiguousarray(pixels))


def _grid(pictures: list[Image.Image]) -> Image.Image:
    columns = math.ceil(math.sqrt(len(pictures)))
    rows = math.ceil(len(pictures) / columns)
    width = max(picture.width for picture in pictures) + _GAP
    height = max(picture.height for picture in pictures) + _GAP
    mode = "RGBA" if any(picture.mode == "RGBA" for picture in pictures) else "RGB"
    grid = Image.new(mode, (columns * width - _GAP, rows * height - _GAP))
    for index, picture in enumerate(pictures):
        row, column = divmod(index, columns)
        grid.paste(picture, (column * width, row * height))
    return grid
