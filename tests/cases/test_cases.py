"""Small programs, one folder for each kind of fault. Their labels are model-labelled.

`# culprit` marks each line that a finding may blame. `# twin: CODE` gives what stands on that line in the correct twin,
whose weights in plain PyTorch are the expected ones.
"""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from support import python, read_json, safetrain, sample

from safetrain import SafeTrainError, guard
from safetrain.rules.doors import start_watching
from safetrain.rules.session import Session

EVERY = sorted(Path(__file__).parent.glob("*/*.py"))
DISTRIBUTED = [case for case in EVERY if "init_process_group" in case.read_text()]


def cases(*kinds):
    chosen = [case for case in EVERY if case.parent.name in kinds and case not in DISTRIBUTED]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case.stem)


def culprit_lines(case):
    return [number for number, line in enumerate(case.read_text().splitlines(), 1) if "# culprit" in line]


def twin_of(case, folder):
    twin = folder / "twin.py"
    twin.write_text(re.sub(r"(?m)^( *).*\btwin: (.*)$", r"\1\2", case.read_text()))
    return twin


def weights(script):
    """Run the script, and return the state of every module and parameter that it names."""
    named = runpy.run_path(str(script), run_name="__main__")
    modules = {name: value.state_dict() for name, value in named.items() if isinstance(value, torch.nn.Module)}
    return modules | {name: value.data for name, value in named.items() if isinstance(value, torch.nn.Parameter)}


def check(script):
    with Session(stops=False, on_finding=lambda finding: None) as session:
        session.audits_every_step = True
        start_watching(session)
        return weights(script), session.report.findings


def assert_plain_torch_gets_it_wrong(case, expected):
    with pytest.raises((RuntimeError, AssertionError), match=r"inplace|not close"):
        torch.testing.assert_close(weights(case), expected)


def assert_blames(findings, case):
    assert findings, "missed"
    assert Path(findings[0].culprit.file) == case
    assert findings[0].culprit.line in culprit_lines(case)


@cases("inplace", "silent_write")
def test_an_overwrite_is_blamed_and_repaired(case, tmp_path):
    expected = weights(twin_of(case, tmp_path))
    assert_plain_torch_gets_it_wrong(case, expected)
    with guard():
        torch.testing.assert_close(weights(case), expected)
    diagnosed, findings = check(case)
    assert_blames(findings, case)
    torch.testing.assert_close(diagnosed, expected)


@cases("step_order", "stale_grad", "scaler")
def test_a_fault_with_several_meanings_is_blamed_and_stopped(case, tmp_path):
    assert_plain_torch_gets_it_wrong(case, weights(twin_of(case, tmp_path)))
    with pytest.raises(SafeTrainError) as stop, guard():
        weights(case)
    assert_blames(stop.value.findings, case)
    assert_blames(check(case)[1], case)


@cases("clean", "inplace", "silent_write", "step_order", "stale_grad", "scaler")
def test_a_correct_program_is_left_alone(case, tmp_path):
    twin = twin_of(case, tmp_path)
    expected = weights(twin)
    diagnosed, findings = check(twin)
    assert [(finding.code, finding.culprit.line) for finding in findings] == []
    with guard() as report:
        trained = weights(twin)
    assert not report.findings
    torch.testing.assert_close([diagnosed, trained], [expected, expected], rtol=0, atol=0)


def result(done):
    return re.search(r"RESULT .*", done.stdout)[0]


@pytest.mark.slow
@pytest.mark.parametrize("case", DISTRIBUTED, ids=lambda case: case.stem)
def test_two_ranks_through_the_command_line(case, tmp_path):
    expected, lines = result(python(twin_of(case, tmp_path))), culprit_lines(case)
    assert result(safetrain("run", case)) == expected
    safetrain("check", "--json", tmp_path / "findings.json", case, status=1 if lines else 0)
    assert all(finding["culprit"]["line"] in lines for finding in read_json(tmp_path / "findings.json")["findings"])


@pytest.mark.slow
def test_a_stop_through_the_command_line():
    case = Path(__file__).parent / "scaler" / "regulariser_skips_the_scaler.py"
    assert f"{case.name}:{culprit_lines(case)[0]}" in safetrain("run", case, status=1).stdout


@pytest.mark.long
@pytest.mark.parametrize("verb", ["check", "run", "fix"])
def test_the_sample_cases_score_in_full(verb, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    assert "faults right" in python(sample("score_cases.py"), verb, timeout=3600).stdout
