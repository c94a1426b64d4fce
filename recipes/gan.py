"""A small GAN that learns to draw shapes, or pictures like those in your folder."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader

from trainkit import Config, SettingsError
from trainkit.recipes.images import Standardised, load_images
from trainkit.recipes.limits import check_positive, check_whole

NOISE = 32  # random numbers per picture


def build(cfg: Config) -> dict[str, Any]:
    check_settings(cfg)
    images = Standardised(load_images(cfg)[0], 127.5, 127.5)  # from -1 to 1, as the generator's are
    model = Gan(cfg.data.size, cfg.model.width)

    def adam(part: nn.Module) -> torch.optim.Adam:
        return torch.optim.Adam(part.parameters(), lr=cfg.optim.lr, betas=(0.0, 0.99))

    # Two phases, in this order, on each batch. Each trains only its own optimizer's parameters.
    return {
        "model": model,
        "optimizer": {"d": adam(model.discriminator), "g": adam(model.generator)},
        "step_fn": {"d": discriminator_loss, "g": generator_loss},
        "train_loader": DataLoader(images, cfg.data.batch_size, shuffle=True, num_workers=cfg.data.workers),
        "callbacks": [Samples()],
    }


def discriminator_loss(model: Gan, batch: list[Tensor]) -> Tensor:
    with torch.no_grad():
        fake = model(noise_for(batch[0]))
    # R1, a penalty on the slope at real pictures. Without it the two networks chase each other in circles.
    with torch.enable_grad():
        real = batch[0].detach().requires_grad_()
        scores = model.discriminator(real)
        [slope] = torch.autograd.grad(scores.sum(), real, create_graph=True)
    penalty = slope.square().sum((1, 2, 3)).mean() / 2
    return F.softplus(-scores).mean() + F.softplus(model.discriminator(fake)).mean() + penalty


def generator_loss(model: Gan, batch: list[Tensor]) -> Tensor:
    return F.softplus(-model.discriminator(model(noise_for(batch[0])))).mean()


def noise_for(images: Tensor) -> Tensor:
    # The trainer seeds the global generators for each batch and phase, so this resumes exactly.
    return torch.randn(len(images), NOISE, device=images.device)


class Gan(nn.Module):
    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        side = size // 8

        def up(inputs: int, outputs: int) -> list[nn.Module]:
            return [nn.GroupNorm(1, inputs), nn.LeakyReLU(0.2), nn.ConvTranspose2d(inputs, outputs, 4, 2, 1)]

        def down(inputs: int, outputs: int) -> list[nn.Module]:
            return [nn.Conv2d(inputs, outputs, 4, 2, 1), nn.LeakyReLU(0.2)]

        self.generator = nn.Sequential(
            nn.Linear(NOISE, 4 * width * side**2),
            nn.Unflatten(1, (4 * width, side, side)),
            *up(4 * width, 2 * width),
            *up(2 * width, width),
            *up(width, 3),
            nn.Tanh(),
        )
        self.discriminator = nn.Sequential(
            *down(3, width),
            *down(width, 2 * width),
            *down(2 * width, 4 * width),
            nn.Flatten(),
            nn.Linear(4 * width * side**2, 1),
        )

    def forward(self, noise: Tensor) -> Tensor:
        return self.generator(noise)


class Samples:
    """Draws 64 pictures, always from the same noise. A GAN's losses say little of its progress."""

    def on_epoch_end(self, run: Any) -> None:
        if not run.is_main:
            return
        noise = torch.randn(64, NOISE, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            pictures = (run.model(noise.to(next(run.model.parameters()).device)).cpu() + 1) / 2
        run.log_image("generated", pictures)
        grid = torch.cat([torch.cat(list(row), dim=2) for row in pictures.split(8)], dim=1)
        Image.fromarray((grid * 255).round().byte().permute(1, 2, 0).numpy()).save(run.run_dir / "generated.png")

    on_end = on_epoch_end  # a run may end in mid-epoch


def check_settings(cfg: Config) -> None:
    check_whole("data.size", cfg.data.size, 8)
    if cfg.data.size % 8:
        raise SettingsError(f"data.size={cfg.data.size}: expected a multiple of 8")
    check_whole("model.width", cfg.model.width, 1)
    check_positive("optim.lr", cfg.optim.lr)
