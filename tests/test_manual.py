"""The README and docs/ agree with each other and with the commands."""

import io
import re
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from ds4.cli.serve import main

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FLAG = r"(?<![\w-])--[a-z][a-z\d-]*[a-z\d](?![\w*-])"
OTHERS_FLAGS = {
    "uv": {"--group", "--python", "--torch-backend"},
    "npm": {"--prefix"},
    "claude": {"--print"},
    "lm_eval": {"--tasks"},
    "mlx.launch": {"--hosts", "--backend", "--hostfile"},
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@cache
def parsed(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page):
    """The file and the anchor of each link or picture that stays in the repository."""
    for block in parsed(page):
        for token in block.children or ():
            target = token.attrGet("href") or token.attrGet("src")
            if target and "://" not in target:
                path, _, anchor = target.partition("#")
                yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub derives them from the headings."""
    tokens = parsed(page)
    titles = (tokens[n + 1].content for n, each in enumerate(tokens) if each.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@cache
def defined_flags():
    """Every flag that a command or a script spells in its source."""
    sources = [*(ROOT / "ds4" / "cli").rglob("*.py"), *(ROOT / "ds4" / "bench").rglob("*.py")]
    sources += (ROOT / "scripts").rglob("*.py")
    return {flag for path in sources for flag in re.findall(f'"({FLAG})"', path.read_text())}


@each_page
def test_links_lead_to_files_and_headings(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), f"{path.name}#{anchor}"


def test_every_page_can_be_reached_from_the_readme():
    reached, unread = set(), [PAGES[0]]
    while unread:
        reached.add(page := unread.pop())
        unread += {path for path, _ in links(page) if path.suffix == ".md"} - reached
    assert set(PAGES) <= reached


@each_page
def test_flags_exist(page, server_flags):
    known = defined_flags().union(server_flags, *OTHERS_FLAGS.values())
    assert set(re.findall(FLAG, page.read_text())) - known == set()


@pytest.fixture(scope="module")
def server_flags():
    """With those whose names the source builds from parts."""
    with redirect_stdout(io.StringIO()) as shown, pytest.raises(SystemExit):
        main(["--help"])
    return set(re.findall(FLAG, shown.getvalue()))


@each_page
def test_paths_into_the_repository_exist(page):
    named = re.findall(r"`((?:ds4|server|metal|scripts|tests)/[a-z_\d/.]+)`", page.read_text())
    named += [
        module.replace(".", "/")
        for module in re.findall(r"python -m ((?:scripts|tests)[\w.]+)", page.read_text())
    ]
    assert [
        name for name in named if not any((ROOT / f"{name}{end}").exists() for end in ("", ".py"))
    ] == []
