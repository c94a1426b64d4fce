"""Circles, rectangles and triangles, drawn on demand. An index always gives the same picture."""

from __future__ import annotations

import functools
import math
import random

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.utils.data import Dataset

CLASSES = ["circle", "rectangle", "triangle"]


class DrawnShapes(Dataset[tuple[Tensor, int]]):
    """Pairs of uint8[3, size, size] and label. Different splits share no picture."""

    def __init__(self, split: str, count: int, size: int) -> None:
        self.split, self.count, self.size = split, count, size
        self.classes = list(CLASSES)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        index = range(self.count)[index]
        label = index % len(CLASSES)
        return _draw(CLASSES[label], self.size, f"{self.split}/{index}").clone(), label


@functools.lru_cache(maxsize=8192)
def _draw(shape: str, size: int, seed: str) -> Tensor:
    rng, side = random.Random(seed), 2 * size  # drawn large and reduced, for smooth edges
    paper = tuple(rng.randrange(0, 96) for _ in "RGB")
    ink = tuple(rng.randrange(128, 256) for _ in "RGB")
    radius = side * rng.uniform(0.25, 0.4)
    x, y = (rng.uniform(radius, side - radius) for _ in "xy")
    image = Image.new("RGB", (side, side), paper)
    pen = ImageDraw.Draw(image)
    if shape == "circle":
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), ink)
    elif shape == "rectangle":
        across, up = (radius * rng.uniform(0.6, 1) for _ in "xy")
        pen.rectangle((x - across, y - up, x + across, y + up), ink)
    else:
        turn = rng.uniform(0, math.tau)
        corners = [turn + math.tau * corner / 3 for corner in range(3)]
        pen.polygon([(x + radius * math.cos(a), y + radius * math.sin(a)) for a in corners], ink)
    return torch.from_numpy(np.array(image.reduce(2))).permute(2, 0, 1).contiguous()
