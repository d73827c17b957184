"""Every relative link of the manual leads to a file, and to a heading that it has."""

import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def anchors(page):
    """GitHub drops a heading's punctuation, and numbers a heading that repeats."""
    tokens, seen = parse(page), Counter()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            text = "".join(part.content for part in tokens[index + 1].children)
            name = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            yield f"{name}-{seen[name]}" if seen[name] else name
            seen[name] += 1


def dead_links(page):
    parts = (part for token in parse(page) for part in token.children or ())
    links = (part.attrs.get("href") or part.attrs.get("src") for part in parts)
    for link in filter(None, links):
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        file = page.parent / unquote(url.path) if url.path else page
        to_heading = url.fragment and file.suffix == ".md"
        if not file.exists() or (
            to_heading and unquote(url.fragment) not in anchors(file)
        ):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_link_is_dead(page):
    assert [*dead_links(page)] == []


def test_a_dead_link_is_found(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "# The `K`, again\n# The K again\n"
        "[a](#the-k-again) [b](a.md#the-k-again-1) [c](#gone) `[d](code.md)`\n\n"
        "| e |\n|---|\n| ![f](gone.png) |\n"
    )
    assert [*dead_links(page)] == ["#gone", "gone.png"]
