"""Remakes docs/images/report.png from a real run. Needs `chromium` on PATH.

python scripts/screenshot.py
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
TARGET = ROOT / "docs" / "images" / "report.png"
RUN = ("recipe=shapes", "debug=true", "model.bug=dead_relu", "run_dir=runs/shapes")
WIDTH, SCALE = 1080, 1.4
SECTIONS = 3  # findings, preflight and samples

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--hide-scrollbars",
)


def chromium(page: Path, *options: str) -> str:
    """Opens a local page in headless Chromium with a fresh profile, and returns what that prints."""
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []  # the sandbox refuses to start as root
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = ["chromium", *_FLAGS, *as_root, f"--user-data-dir={profile}", *options]
        command.append(page.resolve().as_uri())
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


def top_sections(image: Image.Image) -> Image.Image:
    """Cuts at a rule between sections, which is the only thing that spans the page."""
    pixels = np.asarray(image)
    ruled = (pixels != pixels[0, 0]).any(axis=2).mean(axis=1) > 0.9
    rules = np.flatnonzero(ruled[1:] & ~ruled[:-1])
    return image.crop((0, 0, image.width, int(rules[SECTIONS])))


def main() -> None:
    if shutil.which("chromium") is None:
        sys.exit("chromium is not on PATH")
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, "-m", "trainkit.run", *RUN], cwd=scratch, check=False)
        page, shot = Path(scratch, "runs/shapes/report.html"), Path(scratch, "shot.png")
        if not page.exists():
            sys.exit("the run wrote no report")
        if any(str(path) in page.read_text(encoding="utf-8") for path in (ROOT, scratch)):
            sys.exit("the report names a path of this machine, which the picture must not show")
        size = f"--window-size={WIDTH},2400", f"--force-device-scale-factor={SCALE}"
        chromium(page, *size, "--disable-lcd-text", f"--screenshot={shot}")
        TARGET.parent.mkdir(parents=True, exist_ok=True)
        with Image.open(shot) as image:
            top_sections(image.convert("RGB")).save(TARGET, optimize=True)
    print(f"Wrote {TARGET}, {TARGET.stat().st_size // 1000} kB")


if __name__ == "__main__":
    main()
