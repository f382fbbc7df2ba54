"""Runs the Python blocks of the top-level pages and of docs/, in order, with one namespace for each page.

A line `<!-- needs: gpu, torch -->` before a block names what it needs: "gpu", or modules to import.
Such a block is left out where one is missing, so only blocks with the same needs may rely on it.
"""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:^<!-- needs: ([^\n]*?) *-->\s*)?^```python *\n(.*?)^```", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    code: str  # after blank lines, so that tracebacks give the page's line numbers
    needs: frozenset[str]


def blocks_of(text):
    return [
        Block(
            "\n" * text.count("\n", 0, found.start(2)) + found[2],
            frozenset(re.findall(r"\w+", found[1] or "")),
        )
        for found in BLOCK.finditer(text)
    ]


def runs():
    """One without the GPU blocks, and one with them if the page has any."""
    for page in PAGES:
        on_gpu = {"gpu" in block.needs for block in blocks_of(page.read_text(encoding="utf-8"))}
        if False in on_gpu:
            yield pytest.param(page, False, id=page.name)
        if True in on_gpu:
            yield pytest.param(page, True, id=f"{page.name}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "gpu"), list(runs()))
def test_the_examples_run(page, gpu, tmp_path, monkeypatch):
    blocks = [
        block
        for block in blocks_of(page.read_text(encoding="utf-8"))
        if all(gpu if name == "gpu" else find_spec(name) for name in block.needs)
    ]
    if not blocks:
        pytest.skip("every block needs a module that is not installed")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks:
        exec(compile(block.code, str(page), "exec"), namespace)


def test_blocks_are_found_with_their_needs_and_lines():
    text = "```python\na = 1\n```\n```sh\nls\n```\n<!-- needs: gpu, torch -->\n\n```python\nb = 2\n```\n"
    assert blocks_of(text) == [("\na = 1\n", set()), ("\n" * 9 + "b = 2\n", {"gpu", "torch"})]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_python_block_is_run(page):
    text = page.read_text(encoding="utf-8")
    assert len(blocks_of(text)) == len(re.findall(r"```py", text)), "start each at the margin with ```python"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_files_resolve(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
