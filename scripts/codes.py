"""Rewrites the entries in docs/codes from the registry. A test fails until this has been run.

Each page marks where they go with `<!-- codes: STAGE, ... -->` and `<!-- end -->`. The rest is written by hand.
"""

import re
import textwrap
from pathlib import Path

from trainkit.findings.registry import Code, load

PAGES = sorted(Path(__file__).parents[1].glob("docs/codes/*.md"))
SECTION = re.compile(r"<!-- codes: (.+?) -->\n.*?<!-- end -->", re.DOTALL)


def entry(code: Code) -> str:
    items = (f"- **{label}:** {text}" for label, text in code.entry().items())
    lines = (textwrap.fill(item, 120, subsequent_indent="  ", break_on_hyphens=False) for item in items)
    return "\n".join([f"### `{code.name}`", "", *lines])


def section(match: re.Match[str]) -> str:
    codes = [code for _, code in sorted(load().items()) if code.stage in match[1].split(", ")]
    return "\n\n".join([f"<!-- codes: {match[1]} -->", *map(entry, codes), "<!-- end -->"])


def rewritten(page: Path) -> str:
    return SECTION.sub(section, page.read_text(encoding="utf-8"))


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(rewritten(page), encoding="utf-8")
