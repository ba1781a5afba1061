"""The manual's links, anchors and paths lead somewhere, and so do the pages that the source names."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("deploy/**/*.md"), *ROOT.glob("docs/**/*.md")])
FOLDERS = (
    *("coordinator", "decode_node", "kvrelay", "kvrelay_common", "node_runtime", "prompt_node", "proto"),
    *("deploy", "docs", "examples", "scripts", "tests"),
)
REPOSITORY_PATH = re.compile(rf"(?<![\w./~$-])(?:{'|'.join(FOLDERS)})/[\w./*-]*[\w*/]")
SOURCE_SUFFIXES = {".py", ".proto", ".js", ".html", ".sh", ".yml", ".yaml", ".json"}
CODE_BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def target(page, link):
    return (page.parent / (link.partition("#")[0] or page.name)).resolve()


def exists(path, link):
    anchor = link.partition("#")[2]
    return path.exists() and (not anchor or anchor in anchors(path))


@each_page
def test_links_and_anchors_exist(page):
    assert [link for link in relative_links(page) if not exists(target(page, link), link)] == []


@each_page
def test_repository_paths_exist(page):
    code = " ".join(CODE_BLOCK.findall(page.read_text()) + re.findall(r"`[^`]+`", prose(page)))
    assert [path for path in REPOSITORY_PATH.findall(code) if not any(ROOT.glob(path))] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    listed = {index, *(target(index, link) for link in relative_links(index))}
    assert {page.resolve() for page in ROOT.glob("docs/**/*.md")} - listed == set()


def test_pages_that_the_source_names_exist():
    files = [
        file for folder in FOLDERS for file in (ROOT / folder).rglob("*") if file.suffix in SOURCE_SUFFIXES
    ]
    named = {
        link for file in files for link in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text())
    }
    assert "docs/reference/models.md" in named
    assert [link for link in named if not exists(ROOT / link.partition("#")[0], link)] == []
