"""The gan recipe, at a size that learns in seconds."""

from pathlib import Path

import pytest
import torch
from helpers import assert_identical, lines, weights
from PIL import Image

from trainkit.recipes.drawn_shapes import DrawnShapes
from trainkit.recipes.gan import NOISE, Gan
from trainkit.run import main


def gan(*arguments):
    return main(["recipe=gan", "data.size=8", "model.width=8", "report=false", "verbose=0", *arguments])


@pytest.mark.slow
def test_its_pictures_come_to_resemble_the_data():
    real = torch.stack([image for image, _ in DrawnShapes("val", 256, 8)]) / 127.5 - 1

    def distance(model):
        """Between the distributions of each pixel, so that always drawing the mean picture does not pass."""
        fake = model(torch.randn(256, NOISE))
        return (fake.sort(0).values - real.sort(0).values).abs().mean()

    assert gan("run_dir=run", "epochs=3") == 0
    torch.manual_seed(0)
    before = distance(model := Gan(8, 8))
    model.load_state_dict(weights("run"))
    assert distance(model) < before / 2
    assert Image.open("run/generated.png").size == (64, 64)


def test_it_resumes_exactly():
    assert gan("run_dir=straight", "max_steps=6") == 0
    assert gan("run_dir=resumed", "max_steps=3") == 0
    assert main(["resume=resumed", "max_steps=6"]) == 0

    assert_identical(weights("straight"), weights("resumed"))
    assert Path("straight/generated.png").read_bytes() == Path("resumed/generated.png").read_bytes()
    assert {"d/loss", "g/loss"} <= lines("resumed", "metrics.jsonl")[-1].keys()


def test_a_size_that_the_layers_cannot_make_is_refused(capsys):
    assert gan("data.size=20") == 2
    assert "multiple of 8" in capsys.readouterr().err
