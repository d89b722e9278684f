import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.repository import ROOT
from tests.system.docs.pages import MANUAL, PAGES, name_of, tokens_of


def links_of(page):
    for token in tokens_of(page):
        for child in token.children or ():
            if target := child.attrGet("href") or child.attrGet("src"):
                yield urlsplit(target)


def anchors_of(page):
    tokens = tokens_of(page)
    headings = (tokens[i + 1] for i, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", each.content).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_relative_links_resolve(page):
    broken = []
    for link in links_of(page):
        if link.scheme:
            continue
        target = page.parent / unquote(link.path) if link.path else page
        if not target.exists() or (
            link.fragment and target.suffix == ".md" and link.fragment not in anchors_of(target)
        ):
            broken.append(link.geturl())
    assert not broken


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.path for link in links_of(ROOT / "README.md")}
    assert [page.name for page in MANUAL[1:] if page not in linked] == []
