"""The classic bugs that `model.bug=NAME` plants in the shapes recipe. Leave them out of your copy."""

from __future__ import annotations

import difflib
import math

from torch import Tensor, nn
from torch.utils.data import Dataset, Subset

from trainkit import SettingsError
from trainkit.recipes.images import Standardised

BUGS = ("relu_logits", "detach", "dead_relu", "last_batch", "nan_sample")


def plant(bug: str, model: nn.Sequential, train: Standardised, batch_size: int) -> Dataset[tuple[Tensor, int]]:
    """Spoils the model in place, or the dataset. Returns the dataset to train on."""
    match bug:
        case "relu_logits":
            model.add_module("output", nn.ReLU())
        case "detach":
            model.get_submodule("block2").add_module("cut", Detach())
        case "dead_relu":
            nn.init.constant_(model.get_parameter("block2.norm.bias"), -100.0)
        case "nan_sample":
            return WithNaN(train, len(train) // 2)
        case "last_batch":
            if batch_size == 1:
                raise SettingsError("model.bug=last_batch needs data.batch_size of 2 or more")
            model.flatten = FixedBatchFlatten(batch_size)
            if len(train) % batch_size == 0:
                return Subset(train, range(len(train) - 1))
        case _:
            near = difflib.get_close_matches(bug.lower(), BUGS, n=1, cutoff=0)[0]
            raise SettingsError(f"model.bug={bug!r} is not one of {', '.join(BUGS)}; did you mean {near}?")
    return train


class Detach(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return features.detach()


class FixedBatchFlatten(nn.Module):
    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self.batch_size = batch_size

    def forward(self, features: Tensor) -> Tensor:
        return features.view(self.batch_size, -1)


class WithNaN(Dataset[tuple[Tensor, int]]):
    def __init__(self, samples: Standardised, spoiled: int) -> None:
        self.samples, self.classes, self.spoiled = samples, samples.classes, spoiled

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, label = self.samples[index]
        return image * math.nan if index == self.spoiled else image, label
