import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SOURCE_PATH = r"(?<![\w/.-])(?:watchdogd|worker_shim|probes|scripts|tests|benchmarks|docs)/[\w/.-]*[\w/]"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_source_path_exists(page):
    paths = re.findall(SOURCE_PATH, page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_every_function_in_a_story_is_in_its_file():
    steps = re.findall(r"^\d\. `(\S+)` .*, in `(\w+)`", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert steps
    for path, function in steps:
        assert re.search(rf"^ *(async def|def|INLINE \w+) {function}\(", (ROOT / path).read_text(), re.MULTILINE), path
