"""Turns a dataset's uint8 images into a model's inputs."""

from __future__ import annotations

from contextlib import suppress
from typing import TypeAlias

import torch
from torch import Tensor
from torch.utils.data import Dataset

from trainkit.recipes.drawn_shapes import DrawnShapes
from trainkit.recipes.image_folder import ImageFolder

Images: TypeAlias = DrawnShapes | ImageFolder


class Standardised(Dataset[tuple[Tensor, int]]):
    """Floats of mean 0 and deviation 1, moved at random by up to `shift` pixels each way."""

    def __init__(self, images: Images, mean: float, deviation: float, shift: int = 0) -> None:
        self.images, self.classes = images, images.classes
        self.mean, self.deviation, self.shift = mean, deviation, shift

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, label = self.images[index]
        if self.shift:  # the trainer seeds the global generators for each batch, so this resumes exactly
            image = image.roll(torch.randint(-self.shift, self.shift + 1, (2,)).tolist(), (1, 2))
        return (image - self.mean) / self.deviation, label


def pixel_statistics(images: Images, count: int = 128) -> tuple[float, float]:
    """The mean and deviation of the pixels of about `count` images, spread over the dataset."""
    read = []
    for index in range(0, len(images), max(1, len(images) // count)):
        with suppress(OSError):  # a bad file is reported when it is trained on
            read.append(images[index][0])
    pixels = torch.stack(read).float() if read else torch.arange(256.0)
    return round(pixels.mean().item(), 1), max(1.0, round(pixels.std().item(), 1))
