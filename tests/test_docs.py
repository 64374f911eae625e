"""The Python snippets of the manual run."""

import re

import pytest

from ranks import ROOT

PAGES = [
    "guide",
    "recipes",
    "inference",
    "data",
    "steps",
    "long-evaluations",
    "moving",
    "../README",
]


def snippets_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("page", PAGES)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    names = {"generate": list, "prompts": ["a", "b"]} if "README" in page else {}
    assert snippets_of(page)
    for snippet in [snippets_of("guide")[0], *snippets_of(page)]:
        exec(snippet, names)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            if anchor:
                titles = re.findall("^#+ (.*)", target.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in titles]


def test_the_troubleshooting_page_quotes_real_messages():
    source = "".join(file.read_text() for file in ROOT.glob("gatherlib/**/*.py"))
    source = re.sub(r'"\s+f?"', "", source)  # Messages are written over several lines.
    for row in re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M):
        for message in re.findall("`(.*?)`", row):
            assert message in source
