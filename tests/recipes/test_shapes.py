"""The main job, end to end, and the image folders that it reads."""

import json
import os
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.datasets import load_digits

from trainkit import SettingsError
from trainkit.data.datasets import file_of
from trainkit.recipes.drawn_shapes import DrawnShapes
from trainkit.recipes.image_folder import read_image, read_splits
from trainkit.run import main

pytestmark = pytest.mark.slow


def shapes(run_dir, *settings):
    return main(["recipe=shapes", f"run_dir={run_dir}", "report=false", "verbose=0", *settings])


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()] if Path(path).exists() else []


def alarms(run_dir):
    return [f for f in lines(f"{run_dir}/findings.jsonl") if f["severity"] != "info"]


def accuracy(run_dir):
    return lines(f"{run_dir}/metrics.jsonl")[-1]["val/accuracy"]


def same_weights(first, second):
    a, b = (load_file(f"{run_dir}/model.safetensors") for run_dir in (first, second))
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def save(path, image=None, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(list(os.fsencode(path))).integers(0, 256, (40, 40, 3), dtype=np.uint8)
    (image or Image.fromarray(noise)).save(path, **options)
    return path


def tree(root, classes=("cat", "dog"), count=5, suffix="png"):
    for name in classes:
        for number in range(count):
            save(f"{root}/{name}/{number}.{suffix}")


def test_main_job():
    command = [sys.executable, "-m", "trainkit.run", "recipe=shapes", "debug=true", "run_dir=run"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    assert alarms("run") == []
    assert accuracy("run") >= 0.95
    stages = json.loads(Path("run/preflight.json").read_text())["stages"]
    assert len(stages) >= 5
    assert {stage["status"] for stage in stages} == {"passed"}


def test_real_digits():
    digits = load_digits()
    for number, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        save(f"digits/{label}/{number}.png", Image.fromarray((image * 15).astype(np.uint8)))
    assert shapes("run", "debug=true", "data.root=digits") == 0
    assert alarms("run") == []
    assert accuracy("run") >= 0.9


@pytest.mark.parametrize(
    ("bug", "place"),
    [("relu_logits", "output"), ("detach", "block2"), ("dead_relu", "block2"), ("last_batch", "flatten")],
)
def test_planted_bug_is_found_before_the_first_step(bug, place):
    assert shapes("run", "debug=only", f"model.bug={bug}") in (0, 3)
    assert any(place in where for finding in alarms("run") for where in finding["where"])
    assert lines("run/metrics.jsonl") == []


def test_last_batch_is_short_when_the_batch_size_divides_the_data():
    assert shapes("run", "model.bug=last_batch", f"data.batch_size={2409 // 3}") == 1
    assert len(lines("run/metrics.jsonl")) == 2


def test_nan_sample_stops_the_run_with_the_weights_intact():
    assert shapes("run", "model.bug=nan_sample", "checkpoint.every=1") == 1
    done = len(lines("run/metrics.jsonl"))
    assert 5 < done < 2409 // 32
    [sample] = alarms("run")[0]["samples"]
    assert shapes("clean", f"max_steps={done}") == 0
    [failure] = Path("run/failures").iterdir()
    kept = {name: t for file in failure.rglob("*.safetensors") for name, t in load_file(file).items()}
    for weight in load_file("clean/model.safetensors").values():
        assert any(t.shape == weight.shape and torch.equal(t, weight) for t in kept.values())
    assert shapes("skipped", "model.bug=nan_sample", f"skip_samples=[{sample}]", "epochs=1") == 0


def test_debug_workers_and_resume_leave_the_weights_identical():
    assert shapes("plain", "max_steps=90") == 0
    assert shapes("debug", "max_steps=90", "debug=true", "data.workers=2") == 0
    assert same_weights("plain", "debug")
    assert shapes("stopped", "max_steps=33") == 0
    assert not same_weights("plain", "stopped")
    assert main(["resume=stopped", "max_steps=90"]) == 0
    assert same_weights("plain", "stopped")


def test_a_run_on_a_folder_resumes_from_elsewhere(monkeypatch, tmp_path):
    tree("pets")
    assert shapes("run", "data.root=pets", "max_steps=1") == 0
    monkeypatch.chdir("pets")
    assert main([f"resume={tmp_path / 'run'}", "max_steps=2"]) == 0


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("model.bug=detatch", "did you mean detach?"),
        ("data.batch_size=0", "data.batch_size"),
        ("data.batch_size=null", "data.batch_size"),
        ("data.workers=-1", "data.workers"),
        ("optim.lr=-1", "optim.lr"),
        ("model.dropout=1", "model.dropout"),
        ("data.root=nowhere", "nowhere does not exist"),
        ("data.root=.", "no folder with images"),
    ],
)
def test_bad_setting(setting, said, capsys):
    assert shapes("run", setting) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert said in line


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize("kept", [0, 0.7])
def test_unreadable_image_is_named(suffix, kept, capsys):
    tree("pets/train", suffix=suffix)
    tree("pets/val", suffix=suffix)
    bad = Path(f"pets/train/dog/3.{suffix}")
    bad.write_bytes(bad.read_bytes()[: int(kept * bad.stat().st_size)])
    assert shapes("run", "data.root=pets") == 2
    [line] = capsys.readouterr().err.splitlines()
    assert str(bad) in line
    with pytest.raises(OSError, match=str(bad)):
        read_splits(Path("pets"), 8)[0][8]
    assert shapes("skipped", "data.root=pets", "skip_samples=[8]", "max_steps=1") == 0


def test_litter_is_ignored_and_nested_images_are_found():
    tree("pets", count=4)
    wanted = {save("pets/cat/2019/june/A.JPG"), save("pets/dog/b.webp"), *Path("pets").glob("*/*.png")}
    for litter in (".DS_Store", "README.txt", "cat/._0.png", "cat/Thumbs.db", "dog/labels.csv", "dog/x.pdf"):
        Path("pets", litter).write_bytes(b"\0\5\26\7")
    for litter in (
        "__MACOSX/cat/0.png",
        ".ipynb_checkpoints/0.png",
        "cat/.ipynb_checkpoints/0.png",
        "cover.png",
    ):
        save(f"pets/{litter}")
    Path("pets/empty").mkdir()
    Path("pets/cat/loop").symlink_to(Path("pets").absolute())
    train, val = read_splits(Path("pets"), 8)
    assert train.classes == val.classes == ["cat", "dog"]
    assert sorted(train.files + val.files) == sorted(wanted)
    assert file_of(train, 2) == str(train.files[2])


def test_one_folder_is_split_by_class_and_the_same_way_anywhere():
    tree("pets", ["cat"], 20)
    tree("pets", ["dog"], 2)
    tree("pets", ["train"], 1)
    shutil.copytree("pets", "elsewhere/copy")
    (train, val), (_, again) = read_splits(Path("pets"), 8), read_splits(Path("elsewhere/copy"), 8)
    assert train.classes == ["cat", "dog", "train"]
    assert (np.bincount(train.labels).tolist(), np.bincount(val.labels).tolist()) == ([16, 1, 1], [4, 1])
    assert [file.parts[-2:] for file in val.files] == [file.parts[-2:] for file in again.files]


@pytest.mark.parametrize("name", ["val", "Valid", "validation", "test"])
def test_given_splits_share_their_labels(name):
    tree("food/train", ["açaí", "éclair", "寿司"], 2)
    tree(f"food/{name}", [unicodedata.normalize("NFD", "éclair")], 1)
    train, val = read_splits(Path("food"), 8)
    assert train.classes == ["açaí", "éclair", "寿司"]
    assert (len(train), val.labels) == (6, [1])


def test_unlabelled_test_folder_is_left_alone():
    tree("pets/train")
    save("pets/test/0.png")
    assert [len(split) for split in read_splits(Path("pets"), 8)] == [8, 2]


@pytest.mark.parametrize(
    ("folders", "said"),
    [
        (["cat"], "only one class, 'cat'"),
        (["train/cat", "val/cat"], "only one class, 'cat'"),
        (["train/cat", "train/dog", "val/cow"], "lacks: .'cow'."),
        (["train", "val"], "no train/ with one folder of images per class"),
    ],
)
def test_bad_tree(folders, said):
    tree("pets", folders, 2)
    with pytest.raises(SettingsError, match=said):
        read_splits(Path("pets"), 8)


@pytest.mark.parametrize(
    ("name", "mode", "colour", "expected"),
    [
        ("grey.png", "L", 100, (100, 100, 100)),
        ("bits.png", "1", 1, (255, 255, 255)),
        ("deep.png", "I;16", 100 * 257, (100, 100, 100)),
        ("deep.pgm", "I;16", 100 * 257, (100, 100, 100)),
        ("float.tif", "F", 0.2, (51, 51, 51)),
        ("opaque.png", "RGBA", (10, 20, 30, 255), (10, 20, 30)),
        ("clear.png", "RGBA", (10, 20, 30, 0), (128, 128, 128)),
        ("clear-grey.png", "LA", (10, 0), (128, 128, 128)),
        ("palette.gif", "P", (10, 20, 30), (10, 20, 30)),
        ("print.jpg", "CMYK", (255, 0, 0, 0), (0, 255, 255)),
    ],
)
def test_pixel_formats(name, mode, colour, expected):
    image = read_image(save(name, Image.new(mode, (70, 9), colour)), 8)
    assert (image.shape, image.dtype) == ((3, 8, 8), torch.uint8)
    assert image[:, 4, 4].tolist() == pytest.approx(expected, abs=2)


def test_exif_rotation():
    image, exif = Image.new("L", (64, 32)), Image.Exif()
    image.paste(255, (0, 0, 32, 32))
    exif[0x0112] = 6  # the left edge is the top
    upright = read_image(save("photo.jpg", image, exif=exif), 8)
    assert upright[:, :3].min() > 200 > 50 > upright[:, 5:].max()


def test_drawn_splits_are_distinct_and_repeatable():
    train, val = DrawnShapes("train", 30, 16), DrawnShapes("val", 30, 16)
    assert len({image.numpy().tobytes() for split in (train, val) for image, _ in split}) == 60
    train[0][0].zero_()
    assert train[0][0].any()
