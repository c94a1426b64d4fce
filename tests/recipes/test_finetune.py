"""The finetune recipe, on tiny models with random weights. scripts/pretrained.py runs pretrained ones."""

import json
import os
from pathlib import Path

import pytest
import torch
from helpers import assert_same_run, findings, lines, weights
from PIL import Image
from safetensors.torch import load_file

from trainkit.recipes.image_folder import read_image
from trainkit.run import main

pytestmark = pytest.mark.slow

MEAN, DEVIATION = torch.tensor([0.2, 0.4, 0.6]), torch.tensor([0.5, 0.3, 0.4])
COLOURS = ("blue", "green", "red")


@pytest.fixture(autouse=True)
def pictures(in_scratch_folder):
    torch.manual_seed(0)
    for colour in COLOURS:
        Path("pictures", colour).mkdir(parents=True)
        for number in range(20):
            noise = Image.fromarray(torch.randint(256, (20, 28, 3), dtype=torch.uint8).numpy())
            Image.blend(noise, Image.new("RGB", noise.size, colour), 0.5).save(f"pictures/{colour}/{number}.png")


def save_tiny(kind, labels=5):
    import transformers

    if kind == "vit":
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.ViTConfig(image_size=16, patch_size=4, num_labels=labels, **sizes)
    elif kind == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], num_labels=labels)
    else:
        pytest.importorskip("torchvision")
        pytest.importorskip("timm")
        own = {"input_size": [3, 16, 16], "mean": MEAN.tolist(), "std": DEVIATION.tolist()}
        config = transformers.TimmWrapperConfig(architecture="test_resnet", num_labels=labels, pretrained_cfg=own)
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained("tiny")
    if kind != "timm":
        processor = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 20}, "crop_size": 16}
        processor |= {"image_mean": MEAN.tolist(), "image_std": DEVIATION.tolist()}
        Path("tiny/preprocessor_config.json").write_text(json.dumps(processor))


def finetune(*arguments):
    settings = "recipe=finetune model.name=tiny data.root=pictures data.batch_size=8 report=false verbose=0"
    return main([*settings.split(), "optim.lr=3e-3", "optim.head_lr=1e-2", *arguments])


def test_it_learns_with_a_clean_preflight_and_resumes_exactly_from_another_folder():
    save_tiny("vit")
    assert finetune("run_dir=straight") == 0
    assert finetune("run_dir=resumed", "epochs=2", "debug=true") == 0
    os.chdir("pictures")
    assert main(["resume=../resumed", "epochs=5"]) == 0
    os.chdir("..")

    assert_same_run("straight", "resumed")
    for name in ("best.safetensors", "ema.safetensors"):
        assert Path("straight", name).read_bytes() == Path("resumed", name).read_bytes()
    assert [found for found in findings("resumed") if found["severity"] != "info"] == []
    last = lines("straight", "metrics.jsonl")[-1]
    assert last["val/accuracy"] == 1 and last["val/ema/accuracy"] > 0.6


@pytest.mark.parametrize(("kind", "size"), [("vit", None), ("resnet", 24), ("timm", 40)])
def test_the_export_prepares_a_picture_as_training_did(kind, size):
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    save_tiny(kind)
    assert finetune("run_dir=run", "max_steps=2", f"data.size={size}", "export=pretrained") == 0
    file = Path("pictures/red/0.png")
    pixels = AutoImageProcessor.from_pretrained("run/export")(Image.open(file), return_tensors="pt").pixel_values
    expected = (read_image(file, size or 16) / 255 - MEAN[:, None, None]) / DEVIATION[:, None, None]
    torch.testing.assert_close(pixels[0], expected, rtol=0, atol=0.02)  # torchvision may round a pixel otherwise

    model = AutoModelForImageClassification.from_pretrained("run/export")
    assert tuple(model.config.id2label.values()) == COLOURS
    torch.testing.assert_close(dict(model.state_dict()), weights("run"), rtol=0, atol=0)


def test_the_head_is_new_even_if_the_old_one_fits_and_the_rest_is_kept():
    save_tiny("resnet", labels=len(COLOURS))
    assert finetune("run_dir=run", "max_steps=1", "optim.lr=1e-9", "optim.head_lr=1e-9") == 0
    old, new = load_file("tiny/model.safetensors"), weights("run")
    changed = [name for name in old if name.endswith("weight") and not torch.allclose(old[name], new[name])]
    assert changed == ["classifier.1.weight"]


@pytest.mark.parametrize(
    ("argument", "phrase"),
    [
        ("data.size=32", "use 16"),
        ("data.size=big", "data.size=big"),
        ("data.root=nowhere", "does not exist"),
        ("model.name=null", "needs model.name"),
        ("optim.head_lr=0", "optim.head_lr"),
    ],
)
def test_bad_input_names_the_cause(argument, phrase, capsys):
    save_tiny("vit")
    assert finetune(argument) == 2
    assert phrase in capsys.readouterr().err.splitlines()[-1]
