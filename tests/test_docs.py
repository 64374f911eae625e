"""The Python snippets of the manual run."""

import re

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import gatherlib

from ranks import ROOT

PAGES = ["README.md", "docs/guide.md"]


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("page", PAGES)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert snippets
    torch.manual_seed(0)
    names = {"gatherlib": gatherlib, "DataLoader": DataLoader, "cross_entropy": cross_entropy}
    names["dataset"] = [{"x": torch.rand(4), "label": i % 3, "text": str(i)} for i in range(9)]
    names["model"] = torch.nn.Linear(4, 3)
    for snippet in snippets:
        exec(snippet, names)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
