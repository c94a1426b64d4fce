"""Turns the `data` settings into uint8 images, and those into a model's inputs."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Tensor
from torch.utils.data import Dataset

from trainkit import Config
from trainkit.recipes.drawn_shapes import DrawnShapes
from trainkit.recipes.image_folder import ImageFolder, read_splits
from trainkit.recipes.limits import check_whole

Images: TypeAlias = DrawnShapes | ImageFolder


def load_images(cfg: Config) -> tuple[Images, Images]:
    """The training and validation images of `data.root`, or else drawn shapes."""
    for key, least in (("batch_size", 1), ("workers", 0), ("size", 8)):
        check_whole(f"data.{key}", cfg.data[key], least)
    if cfg.data.root is None:
        return DrawnShapes("train", 2409, cfg.data.size), DrawnShapes("val", 600, cfg.data.size)
    root = Path(str(cfg.data.root)).expanduser().absolute()
    cfg.data.root = str(root)  # as the run saves it, so that it resumes from any folder
    train, val = read_splits(root, cfg.data.size)
    if cfg.on_failure == "stop" and cfg.replay is None:
        train.check(skip=set(cfg.skip_samples))
        val.check()
    return train, val


class Standardised(Dataset[tuple[Tensor, int]]):
    """Floats of mean 0 and deviation 1, moved at random by up to `shift` pixels each way."""

    def __init__(self, images: Images, mean: float | Tensor, deviation: float | Tensor, shift: int = 0) -> None:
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
