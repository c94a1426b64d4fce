"""Reads a tree with one folder of images per class, as people have them."""

from __future__ import annotations

import os
import unicodedata
import zlib
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

from trainkit import SettingsError

Listing = dict[str, list[Path]]  # class name -> its files

SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jp2",
    ".jpe",
    ".jpeg",
    ".jpg",
    ".pbm",
    ".pgm",
    ".png",
    ".pnm",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
_TRAIN, _VAL = ("train", "training"), ("val", "valid", "validation", "dev", "test", "testing")
_LITTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
_VAL_SHARE = 0.2
_CHECKED_FILES, _CHECKED_BYTES = 5000, 32 << 20


class ImageFolder(Dataset[tuple[Tensor, int]]):
    """Pairs of uint8[3, size, size] and label."""

    def __init__(self, listing: Listing, classes: list[str], size: int) -> None:
        self.classes, self.size = classes, size
        self.files = [file for name in classes for file in listing.get(name, [])]
        self.labels = [label for label, name in enumerate(classes) for _ in listing.get(name, [])]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return read_image(self.files[index], self.size), self.labels[index]

    def check(self, skip: Collection[int] = ()) -> None:
        """Reads as many images as is quick, so that a small folder's bad file is named before training."""
        spent = 0
        for index, file in enumerate(self.files[:_CHECKED_FILES]):
            if index not in skip:
                try:
                    read_image(file, self.size)
                except OSError as error:
                    raise SettingsError(f"{error}; repair or remove it") from None
                if (spent := spent + file.stat().st_size) > _CHECKED_BYTES:
                    return


def read_splits(root: Path, size: int) -> tuple[ImageFolder, ImageFolder]:
    """The training and validation sets: `root`'s own, or else a fifth of each class held out."""
    if not root.is_dir():
        raise SettingsError(f"data.root: {root} {'is not a folder' if root.exists() else 'does not exist'}")
    folders = {folder.name.lower(): folder for folder in _entries(root) if folder.is_dir()}
    # A folder called "train" with no folders in it is a class: trains, beside cars and boats.
    splits = {name: found for name in _TRAIN + _VAL if name in folders and (found := _list(folders[name]))}
    train_name = next((name for name in _TRAIN if name in splits), None)
    val_name = next((name for name in _VAL if name in splits), None)
    train = splits[train_name] if train_name else _list(root)
    source = folders[train_name] if train_name else root
    if not train_name and train and set(folders) <= {*_TRAIN, *_VAL}:
        raise SettingsError(f"data.root: {root} has splits, but no train/ with one folder of images per class")
    if len(train) < 2:
        has = f"only one class, {next(iter(train))!r}" if train else "no folder with images in it"
        raise SettingsError(f"data.root: {source} has {has}; it needs one folder of images per class")
    if train_name and val_name:
        val = splits[val_name]
        if unknown := sorted(set(val) - set(train)):
            raise SettingsError(f"data.root: {folders[val_name]} has classes that {source} lacks: {unknown}")
    else:
        train, val = _hold_out(train, source)
    classes = sorted(train)
    return ImageFolder(train, classes, size), ImageFolder(val, classes, size)


def read_image(file: Path, size: int) -> Tensor:
    try:
        with Image.open(file) as image:
            image.draft(None, (2 * size, 2 * size))  # a large JPEG decodes much faster at a lower scale
            small = _to_rgb(ImageOps.exif_transpose(image)).resize((size, size), Image.Resampling.BILINEAR)
    except Exception as error:  # Pillow's decoders raise many kinds
        reason = "not a known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise OSError(f"cannot read the image {file}: {reason}") from error
    return torch.from_numpy(np.array(small)).permute(2, 0, 1).contiguous()


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255 rather than scale them
        values = np.asarray(image, dtype=np.float32)
        deep = image.mode.startswith("I;16") or values.max() > 255
        white = 65535 if deep else 1 if image.mode == "F" and values.max() <= 1 else 255
        image = Image.fromarray(np.nan_to_num(values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:  # on grey, both black and white drawings stay visible
        image = Image.alpha_composite(Image.new("RGBA", image.size, "gray"), image.convert("RGBA"))
    return image.convert("RGB")


def _list(root: Path) -> Listing:
    listing: Listing = {}
    for folder in _entries(root):
        if folder.is_dir() and (files := _images(folder, {root.resolve()})):
            listing.setdefault(_normal(folder.name), []).extend(files)
    return listing


def _images(folder: Path, above: set[Path]) -> list[Path]:
    if (real := folder.resolve()) in above:  # a link back up the tree
        return []
    files = []
    for entry in _entries(folder):
        if entry.is_dir():
            files += _images(entry, above | {real})
        elif entry.suffix.lower() in SUFFIXES:
            files.append(entry)
    return files


def _entries(folder: Path) -> list[Path]:
    try:
        names = sorted(os.listdir(folder), key=_normal)
    except OSError as error:
        raise SettingsError(f"data.root: cannot list {folder}: {error.strerror}") from None
    return [folder / name for name in names if not name.startswith(".") and name not in _LITTER]


def _hold_out(listing: Listing, root: Path) -> tuple[Listing, Listing]:
    """The split follows from the files' names alone, so it is the same for every seed and machine."""

    def lot(file: Path) -> int:
        return zlib.crc32(_normal(file.relative_to(root).as_posix()).encode(errors="replace"))

    train, val = {}, {}
    for name, files in listing.items():
        count = max(1, round(len(files) * _VAL_SHARE)) if len(files) > 1 else 0
        held = set(sorted(files, key=lot)[:count])
        train[name] = [file for file in files if file not in held]
        val[name] = [file for file in files if file in held]
    if not any(val.values()):
        raise SettingsError(f"data.root: {root} has one image per class, which leaves none for validation")
    return train, val


def _normal(name: str) -> str:
    """macOS writes é as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)
