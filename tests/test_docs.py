"""The code in the README and the manual runs, and their links resolve."""

import dataclasses
import inspect
import re

import pytest

import ineq
from tests.doc_pages import CODE_BLOCK_PATTERN, REPOSITORY_ROOT, read_page

PAGES = sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")])


@pytest.mark.parametrize(
    "page", [p for p in PAGES if CODE_BLOCK_PATTERN.search(read_page(p))], ids=lambda p: p.name
)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace = {"__name__": page.stem}
    for block in CODE_BLOCK_PATTERN.findall(read_page(page)):
        exec(compile(block, page.name, "exec"), namespace)
    for name, value in list(namespace.items()):
        if name.startswith("test_") and callable(value):
            value()


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`.*?`", "", read_page(page), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_page(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in headings]


def test_api_reference_names_every_export_option_and_field():
    reference = read_page(REPOSITORY_ROOT / "docs" / "api.md")
    for name in ineq.__all__:
        exported = getattr(ineq, name)
        identifiers = [name]
        if dataclasses.is_dataclass(exported) or not name.endswith("Error"):
            identifiers += inspect.signature(exported).parameters
        assert not [
            identifier
            for identifier in identifiers
            if not re.search(rf"\b{identifier}\b", reference)
        ]
