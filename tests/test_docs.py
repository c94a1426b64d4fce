"""The manual: its examples run, its links lead somewhere, and it covers every setting and every code.

A page's commands run in order in an empty folder, and then its Python does:
- `python` blocks run in order, in one namespace. A `py` block is a fragment, and does not run.
- A `python` or `yaml` block that starts with `# name.py` or `# name.yaml` is written to that file instead.
- The trainkit commands in `sh` and `console` blocks have their settings checked, and on the pages in RUN they run.
  One must exit with 0, unless it ends in `# exits with N` or is shown with an error. Findings shown must appear.
"""

import re
import runpy
import shlex
from collections import Counter
from pathlib import Path

import pytest
from processes import Process, run

from trainkit.config import Config, flatten, recipe, settings
from trainkit.findings.registry import load

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
RUN = {"checkpoints.md", "checks.md", "failures.md", "own-model.md", "settings.md"}  # whose commands are short

BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:-m trainkit\.run|scripts/run|slurm\.sbatch) (.*)")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return BLOCK.sub("", read(page))


def commands(language, block):
    """Each trainkit command's line, its arguments, and the output that is shown after it."""
    block = block.replace("\\\n", " ")
    entries = {"sh": block.splitlines(), "console": re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]}
    for entry in entries.get(language, ()):
        line, _, shown = entry.partition("\n")
        if found := COMMAND.search(line):
            yield line, shlex.split(found[1], comments=True), shown


def check_settings(arguments):
    if arguments[0] in ("--help", "report"):
        return
    given = settings.from_arguments(arguments)
    given.pop("config", None)
    known = recipe.built_in().get(given.get("recipe"))
    settings.resolve(given, recipe=known and known.defaults())


def check_run(line, arguments, shown):
    process = run(*arguments)
    stated = re.search(r"# exits with (\d+)", line)
    expected = [int(stated[1])] if stated else [1, 3] if "error[" in shown else [0]
    assert process.code in expected, f"{line}\n{process.output}"
    for headline in re.findall(r"^(?:error|warning)\[.*", shown, re.MULTILINE):
        assert headline in process.output


def run_python(path):
    """In a process of its own, so that a page's imports and seeds reach no other test."""
    text, namespace = read(Path(path)), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        if block[1] == "python" and not file_name(block[2]):
            padding = "\n" * text.count("\n", 0, block.start(2))  # for the page's own line numbers
            exec(compile(padding + block[2], path, "exec"), namespace)


def file_name(block):
    found = re.match(r"# (\w+\.(?:py|yaml))\n", block)
    return found and found[1]


@pytest.mark.slow
@each_page
def test_the_examples_run(page):
    blocks = BLOCK.findall(read(page))
    for language, block in blocks:
        if language in ("python", "yaml") and (name := file_name(block)):
            Path(name).write_text(block, encoding="utf-8")
        for line, arguments, shown in commands(language, block):
            check_settings(arguments)
            if page.name in RUN and page.parent == DOCS and "recipe=text" not in arguments:  # that one downloads
                check_run(line, arguments, shown)
    if any(language == "python" for language, _ in blocks):
        process = Process(run_python, str(page)).wait()
        assert process.code == 0, process.output


def anchors(page):
    """As GitHub makes them."""
    seen = Counter()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        slug = re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-")
        yield f"{slug}-{seen[slug]}" if seen[slug] else slug
        seen[slug] += 1


@each_page
def test_the_links_lead_somewhere(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    assert [link for link in links if "://" not in link and not resolves(link)] == []


def test_every_setting_is_listed_with_its_default():
    table = prose(DOCS / "settings.md").partition("## Keys")[2].partition("\n## ")[0]
    listed = dict(re.findall(r"^\| `([\w.]+)` \| `?(.+?)`? \|", table, re.MULTILINE))
    defaults = dict(flatten(Config().to_dict()))
    assert list(listed) == list(defaults)
    as_read = settings.resolve(settings.from_arguments(f"{key}={value}" for key, value in listed.items()))
    assert as_read == Config(weighting="count")


def test_every_code_has_one_entry():
    pages = "\n".join(map(prose, (DOCS / "codes").glob("*.md")))
    assert Counter(re.findall(r"^#{2,3} `(.+)`$", pages, re.MULTILINE)) == Counter(list(load()))


def test_the_pages_of_codes_are_what_the_registry_says():
    script = runpy.run_path(ROOT / "scripts/codes.py")
    stale = [page.name for page in script["PAGES"] if script["rewritten"](page) != read(page)]
    assert script["PAGES"] and not stale, "run scripts/codes.py"
