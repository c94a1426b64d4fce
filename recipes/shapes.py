"""A small CNN that classifies drawn shapes, or your own folder of images."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from trainkit import Config, SettingsError
from trainkit.recipes.images import Standardised, load_images, pixel_statistics
from trainkit.recipes.limits import check_positive
from trainkit.recipes.planted_bugs import plant


def build(cfg: Config) -> dict[str, Any]:
    check_settings(cfg)
    train_images, val_images = load_images(cfg)
    mean, deviation = pixel_statistics(train_images)
    train: Any = Standardised(train_images, mean, deviation, shift=cfg.data.size // 16)
    val = Standardised(val_images, mean, deviation)
    model = small_cnn(len(train.classes), cfg.model.dropout)
    if cfg.model.bug is not None:
        train = plant(str(cfg.model.bug), model, train, cfg.data.batch_size)
    optimizer = torch.optim.AdamW(model.parameters(), lr=cfg.optim.lr)
    batching = {"batch_size": cfg.data.batch_size, "num_workers": cfg.data.workers}
    return {
        "model": model,
        "optimizer": optimizer,
        # The schedule does not know where the run ends, so a finished run can be resumed for longer.
        "scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (1 + step / 100) ** -0.5),
        "train_loader": DataLoader(train, shuffle=True, **batching),
        "val_loader": DataLoader(val, **batching),
        "loss_fn": nn.CrossEntropyLoss(),
    }


class GlobalMaxPool(nn.Module):
    """`nn.AdaptiveMaxPool2d(1)`, whose backward pass CUDA refuses under `deterministic=true`."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.max_pool2d(x, x.shape[-2:])


def small_cnn(classes: int, dropout: float) -> nn.Sequential:
    def block(inputs: int, outputs: int) -> nn.Sequential:
        conv = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
        return nn.Sequential(OrderedDict(conv=conv, norm=nn.GroupNorm(4, outputs), relu=nn.ReLU()))

    layers = OrderedDict(
        block1=block(3, 16),
        block2=block(16, 32),
        block3=block(32, 64),
        pool=GlobalMaxPool(),
        flatten=nn.Flatten(),
        dropout=nn.Dropout(dropout),
        head=nn.Linear(64, classes),
    )
    return nn.Sequential(layers)


def check_settings(cfg: Config) -> None:
    check_positive("optim.lr", cfg.optim.lr)
    if cfg.model.dropout is None or not 0 <= cfg.model.dropout < 1:
        raise SettingsError(f"model.dropout={cfg.model.dropout}: expected 0 or more, and less than 1")
