"""Measures the page as Chromium lays it out."""

import html
import json
import re
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from report.folders import add_failure, error, falling, large_stages, make_run

from trainkit import write_report
from trainkit.data.source import Batch
from trainkit.report.samples import save_samples

pytestmark = pytest.mark.slow

pytestmark = pytest.mark.skipif(shutil.which("chromium") is None, reason="needs chromium on PATH")

MARKUP = "\"'><img src=x><script>document.title='ran'</script>{{7*7}}$x$三角形"
WIDTHS = (360, 800, 1280)

# The report has no script and allows none, so a page around it measures it, in a frame of each width.
MEASURE = """
function measure(frame) {
  const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  const box = element => element.getBoundingClientRect();
  const height = page.documentElement.scrollHeight;
  all("details").forEach(details => details.open = true);
  const collide = labels => labels.slice(1).some((label, n) => {
    const a = box(labels[n]), b = box(label);
    return a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  });
  return {
    height, width: page.documentElement.scrollWidth, title: page.title,
    sections: all("section").map(section => section.id),
    scripts: all("script").length,
    images: all("img").map(image => image.naturalWidth),
    labels: all(".samples b").map(label => label.textContent),
    message: page.querySelector(".finding h3").textContent,
    traceback: page.querySelector("pre").textContent,
    collisions: all(".plot").filter(plot => collide([...plot.querySelectorAll(".x, .y")])).length,
    narrowest: Math.min(...all(".plot, .bars i").map(element => box(element).width)),
    deadLinks: all("a").filter(link => !page.querySelector(link.getAttribute("href"))).length,
  };
}
const iframes = () => [...document.querySelectorAll("iframe")];
onload = () => document.body.textContent = JSON.stringify(iframes().map(measure));
"""


class Named:
    classes = (MARKUP,)


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    folder, long = tmp_path_factory.mktemp("browser"), "x" * 300
    failure = error(5001, message=MARKUP, where=[long], evidence={MARKUP: long, "replay": long}, help=MARKUP)
    rows = ({**row, MARKUP + long: 1e-7 * row["step"]} for row in falling(5000))
    alert = error(2500, "loss-spike", "babysitter", "warning")
    stages = large_stages(name=MARKUP + "y" * 40)
    run = make_run(folder / long[:200], rows, [alert, failure], stages, {"data": {long: MARKUP + long}})
    for place in (run, add_failure(run, failure, error=MARKUP + long, traceback=MARKUP + long)):
        save_samples(place, [Batch(0, 0, [0, 1], (torch.rand(2, 3, 8, 8), torch.tensor([0, 0])))], Named(), [1])
    page = html.escape(write_report(run).read_text())
    frames = "".join(f'<iframe width="{width}" srcdoc="{page}"></iframe>' for width in WIDTHS)
    (folder / "frames.html").write_text(f"<meta charset=utf-8><script>{MEASURE}</script>{frames}")
    chromium = runpy.run_path(Path(__file__).parents[2] / "scripts/screenshot.py")["chromium"]
    body = re.search(r"<body>(.*)</body>", chromium(folder / "frames.html", "--dump-dom"), re.DOTALL)[1]
    return dict(zip(WIDTHS, json.loads(html.unescape(body)), strict=True))


def test_the_sections_come_in_order_and_links_lead_to_them(layouts):
    order = "findings preflight samples classes overfit gradients dead history failure settings"
    assert layouts[1280]["sections"] == order.split()
    assert layouts[1280]["deadLinks"] == 0


def test_users_text_stays_text(layouts):
    page = layouts[1280]
    assert page["scripts"] == 0 and page["title"].endswith("Training failed at step 5,001")
    assert page["images"] == [8] * 4
    assert page["labels"] == [MARKUP] * 4
    assert page["message"] == MARKUP and page["traceback"].startswith(MARKUP)


@pytest.mark.parametrize("width", WIDTHS)
def test_a_large_run_with_long_names_fits_any_screen(layouts, width):
    page = layouts[width]
    assert page["width"] == width
    assert page["collisions"] == 0
    assert page["narrowest"] >= 30
    assert page["height"] < 10_000  # a row for each layer and class would take 50,000
