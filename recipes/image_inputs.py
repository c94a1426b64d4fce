"""The size and the normalisation that a pretrained image model expects."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor


class Inputs(NamedTuple):
    size: int
    mean: Tensor  # [3, 1, 1], for pixels from 0 to 255
    deviation: Tensor


def read_inputs(processor: Any) -> Inputs:
    """Measured on a black and a white picture, since image processors name their settings in many ways."""
    pictures = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white")]
    pixels = processor(pictures, return_tensors="pt")["pixel_values"]
    height, width = pixels.shape[-2:]
    black, white = pixels[:, :, height // 2, width // 2, None, None].double()
    deviation = 255 / (white - black)
    # Rounded, so that the last digit does not depend on whether the processor ran on Pillow or torchvision.
    return Inputs(height, (-black * deviation).round(decimals=3).float(), deviation.round(decimals=3).float())


def write_inputs(inputs: Inputs, folder: Path) -> None:
    """An image processor that does what training did. The model's own may crop, or resize otherwise."""
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    if "pretrained_cfg" in config:  # a timm model's is made from this
        size = [3, inputs.size, inputs.size]
        config["pretrained_cfg"] |= {"input_size": size, "crop_pct": 1.0, "crop_mode": "squash"}
        config["pretrained_cfg"] |= {"test_input_size": size, "test_crop_pct": 1.0, "interpolation": "bilinear"}
        (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
        return
    settings = {
        "image_processor_type": "ViTImageProcessor",
        "do_convert_rgb": True,
        "size": {"height": inputs.size, "width": inputs.size},
        "resample": Image.Resampling.BILINEAR,
        "image_mean": (inputs.mean.flatten() / 255).tolist(),
        "image_std": (inputs.deviation.flatten() / 255).tolist(),
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")
