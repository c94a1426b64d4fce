"""Fine-tunes a pretrained Transformers or timm image model on your folder of images."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from trainkit import Config, SettingsError
from trainkit.recipes.exports import AlsoExport
from trainkit.recipes.extras import require
from trainkit.recipes.image_inputs import read_inputs, write_inputs
from trainkit.recipes.images import Standardised, load_images
from trainkit.recipes.limits import check_positive, check_whole


def build(cfg: Config) -> dict[str, Any]:
    check_settings(cfg)
    transformers = require("transformers", "recipe=finetune", extra="finetune")
    if Path(cfg.model.name).is_dir():
        cfg.model.name = str(Path(cfg.model.name).absolute())  # so that the run resumes from any folder
    try:
        inputs = read_inputs(transformers.AutoImageProcessor.from_pretrained(cfg.model.name))
        cfg.data.size = inputs.size if cfg.data.size is None else cfg.data.size
        train_images, val_images = load_images(cfg)
        model = transformers.AutoModelForImageClassification.from_pretrained(
            cfg.model.name,
            dtype=torch.float32,
            num_labels=len(train_images.classes),  # timm's models do not count the names
            id2label=dict(enumerate(train_images.classes)),
            label2id={name: label for label, name in enumerate(train_images.classes)},
            ignore_mismatched_sizes=True,
        )
    except ImportError:  # Transformers loads timm's models through timm
        require("timm", f"model.name={cfg.model.name}", extra="timm")
        raise
    vars(model.config).pop("label_names", None)  # a timm model would export these old names in place of ours
    if cfg.data.size != inputs.size:
        check_size(model, cfg, inputs.size)

    head = renew_head(model)
    body = [parameter for parameter in model.parameters() if not any(parameter is new for new in head)]
    optimizer = torch.optim.AdamW([{"params": body}, {"params": head, "lr": cfg.optim.head_lr}], lr=cfg.optim.lr)
    train = Standardised(train_images, inputs.mean, inputs.deviation, shift=cfg.data.size // 16)
    val = Standardised(val_images, inputs.mean, inputs.deviation)
    batching = {"batch_size": cfg.data.batch_size, "num_workers": cfg.data.workers}
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, partial(rise_and_fall, warmup=cfg.optim.warmup)),
        "train_loader": DataLoader(train, shuffle=True, **batching),
        "val_loader": DataLoader(val, **batching),
        "step_fn": classify,
        "callbacks": [AlsoExport(partial(write_inputs, inputs._replace(size=cfg.data.size)))] if cfg.export else [],
    }


def classify(model: Any, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    images, labels = batch
    logits = model(images).logits
    return {"loss": nn.functional.cross_entropy(logits, labels), "prediction": logits, "target": labels}


def rise_and_fall(step: int, warmup: int) -> float:
    """It does not know where the run ends, so a finished run can be resumed for longer."""
    progress = (step + 1) / warmup
    return min(progress, progress**-0.5)


def renew_head(model: Any) -> list[nn.Parameter]:
    """Starts the last layer afresh, also where the old one had as many classes. Returns its parameters."""
    layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    head = [layer for layer in layers if len(layer.weight) == model.config.num_labels][-1]
    nn.init.normal_(head.weight, std=1e-3)  # small, so that its first errors do not spoil the pretrained layers
    if head.bias is not None:
        nn.init.zeros_(head.bias)
    return list(head.parameters())


def check_size(model: Any, cfg: Config, own: int) -> None:
    try:
        with torch.no_grad():
            model(torch.zeros(1, 3, cfg.data.size, cfg.data.size))
    except (AssertionError, RuntimeError, ValueError) as error:
        raise SettingsError(f"data.size={cfg.data.size} does not suit {cfg.model.name}; use {own}. {error}") from None


def check_settings(cfg: Config) -> None:
    if not cfg.model.name:
        raise SettingsError("recipe=finetune needs model.name: a name on the Hugging Face hub, or a folder")
    check_positive("optim.lr", cfg.optim.lr)
    check_positive("optim.head_lr", cfg.optim.head_lr)
    check_whole("optim.warmup", cfg.optim.warmup, 1)
