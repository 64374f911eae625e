"""The Python snippets of the manual run."""

import re

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import gatherlib

from ranks import ROOT

PAGES = [
    "README.md",
    *(f"docs/{name}.md" for name in ("guide", "steps", "long-evaluations", "moving")),
]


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
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    if torch.distributed.is_initialized() and "steps" in page:
        names["model"] = torch.nn.parallel.DistributedDataParallel(names["model"])
    names["optimizer"] = torch.optim.SGD(names["model"].parameters(), lr=0.1)
    names["torch"] = torch
    for snippet in snippets:
        exec(snippet, names)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_troubleshooting_page_quotes_real_messages():
    source = "".join(file.read_text() for file in ROOT.glob("gatherlib/**/*.py"))
    source = re.sub(r'"\s+f?"', "", source)  # Messages are written over several lines.
    for row in re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M):
        for message in re.findall("`(.*?)`", row):
            assert message in source
