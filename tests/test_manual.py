"""The manual's examples do what it says."""

import re
import runpy

import pytest
import torch
from support import REPOSITORY, read_json, safetrain

from safetrain import SafeTrainError, guard
from safetrain.findings.codes import HEADLINES, explain

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]


def examples(code, folder):
    """The page's failing and corrected scripts, and the line that a finding must blame."""
    failing, corrected = re.findall(r"```python\n(.*?)```", explain(code), re.DOTALL)
    (folder / "failing.py").write_text(failing)
    (folder / "corrected.py").write_text(corrected)
    return folder / "failing.py", folder / "corrected.py", failing[: failing.index("# blamed")].count("\n") + 1


def findings_of(script):
    torch.manual_seed(0)
    try:
        with guard() as report:
            names = runpy.run_path(str(script))
    except SafeTrainError as stop:
        return stop.findings
    return names.get("report", report).findings


@pytest.mark.parametrize("code", sorted(HEADLINES.keys() - {"ST501"}))
def test_a_rule_page(code, tmp_path):
    failing, corrected, line = examples(code, tmp_path)
    (finding,) = findings_of(failing)
    assert (finding.code, finding.culprit.line) == (code, line)
    assert finding.repaired == ("**Repaired" in explain(code))
    assert findings_of(corrected) == []
    assert explain(code).startswith(f"# {code}: {HEADLINES[code]}\n")


@pytest.mark.slow
def test_the_page_about_ranks(tmp_path):
    failing, corrected, line = examples("ST501", tmp_path)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    safetrain("check", "--json", tmp_path / "findings.json", *torchrun, failing, status=1)
    (finding,) = read_json(tmp_path / "findings.json")["findings"]
    assert (finding["code"], finding["culprit"]["line"], finding["ranks"]) == ("ST501", line, [0, 1])
    safetrain("check", *torchrun, corrected)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
