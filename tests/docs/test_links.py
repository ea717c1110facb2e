"""What the docs point at exists, and so do the pages that the code points at."""

import re

import pytest

from tests.docs.pages import PAGES, README, Page
from tests.support.commands import ROOT

SOURCES = ("tirx_prof", "kernels", "codegen", "bench", "examples", "tests")


def targets(page):
    return {(page.path.parent / link.partition("#")[0]).resolve() for link in page.links}


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_and_anchors_lead_somewhere(page):
    for link in page.links:
        name, _, anchor = link.partition("#")
        target = page.path.parent / name if name else page.path
        assert target.exists(), link
        assert not anchor or anchor in Page(target).anchors, link


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_the_files_that_a_page_names_exist(page):
    named = re.findall(rf"(?<![\w/])(?:{'|'.join(SOURCES)})/[\w./-]*[\w/]", page.text)
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_readme_lists_every_page():
    assert {page.path.resolve() for page in PAGES[1:]} <= targets(README)


def test_every_picture_is_shown_and_is_a_webp():
    pictures = {path.resolve() for path in (ROOT / "docs/images").iterdir()}
    assert pictures == {it for page in PAGES for it in targets(page) if it.suffix == ".webp"}
    assert all(path.read_bytes()[8:12] == b"WEBP" for path in pictures)


def test_the_pages_that_the_code_names_exist():
    files = (path for folder in SOURCES for path in (ROOT / folder).rglob("*.py"))
    named = {name for path in files for name in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert [name for name in named if not (ROOT / name).exists()] == []
