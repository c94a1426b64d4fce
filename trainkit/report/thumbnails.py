"""Tensors as small pictures: which ones are images, and how to show values that no screen can."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from torch import Tensor

NON_FINITE_COLOUR = (255, 0, 255)
_SIDE = 112  # of a thumbnail, in pixels
_CHANNELS = (1, 3, 4)  # grey, RGB and RGBA
_MIN_SIDE = 5

Pixels = NDArray[Any]  # height, width, channels


def as_image(value: Any) -> Pixels | None:
    """One sample's field as pixels, if its type and shape are an image's."""
    if not isinstance(value, Tensor) or value.is_meta or value.is_nested or value.layout != torch.strided:
        return None
    if not value.is_floating_point() and value.dtype != torch.uint8:
        return None
    if value.ndim == 2 and max(value.shape) <= 1.5 * min(value.shape):  # a longer one is a sequence
        value = value[..., None]
    elif value.ndim == 3 and value.shape[0] in _CHANNELS:
        value = value.permute(1, 2, 0)
    if value.ndim != 3 or value.shape[2] not in _CHANNELS or min(value.shape[:2]) < _MIN_SIDE:
        return None
    pixels = value.detach().cpu()
    return (pixels if pixels.dtype in (torch.uint8, torch.float64) else pixels.float()).numpy()


def value_range(pixels: Pixels) -> tuple[float, float] | None:
    """The least and the greatest finite value."""
    finite = pixels[np.isfinite(pixels)]
    return (float(finite.min()), float(finite.max())) if finite.size else None


def shared_scale(images: Sequence[Pixels]) -> tuple[float, float]:
    """The values to draw as black and white. One scale for all, so that an odd image looks odd."""
    if all(pixels.dtype == np.uint8 for pixels in images):
        return 0.0, 255.0
    ranges = [ends for pixels in images if (ends := value_range(pixels))]
    varied = [(low, high) for low, high in ranges if low < high]
    if not varied:
        return 0.0, 1.0
    usual = sorted(high - low for low, high in varied)[(len(varied) - 1) // 2]
    ordinary = [(low, high) for low, high in varied if high - low <= 4 * usual]  # an outlier would turn the rest grey
    return min(low for low, _ in ordinary), max(high for _, high in ordinary)


def thumbnail(pixels: Pixels, black: float, white: float) -> str:
    """A data URL."""
    with np.errstate(all="ignore"):
        levels = np.nan_to_num((pixels[..., :3].astype(np.float64) - black) / (white - black)).clip(0, 1)
    colours = np.broadcast_to((levels * 255).round().astype(np.uint8), (*pixels.shape[:2], 3))
    image = Image.fromarray(np.ascontiguousarray(colours))
    image.thumbnail((_SIDE, _SIDE))
    if (non_finite := ~np.isfinite(pixels)).any():
        _mark(image, non_finite)
    # A small image is shown enlarged, so it must be lossless. For a large one, a small file matters more.
    kind = "png" if non_finite.any() or max(image.size) <= 64 else "jpeg"
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _mark(image: Image.Image, non_finite: NDArray[np.bool_]) -> None:
    """Enlarged and outlined, so that one pixel of a large image shows, whatever colour is around it."""
    rows, columns, _ = np.nonzero(non_finite)
    mask = np.zeros((image.height, image.width), np.uint8)
    mask[rows * image.height // non_finite.shape[0], columns * image.width // non_finite.shape[1]] = 255
    core = Image.fromarray(mask)
    if radius := max(image.size) // 28:
        core = core.filter(ImageFilter.MaxFilter(2 * radius + 1))
        image.paste("black", mask=core.filter(ImageFilter.MaxFilter(3)))
    image.paste(NON_FINITE_COLOUR, mask=core)
