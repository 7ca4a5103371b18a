"""`safetrain fix` as a user runs it."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest
from support import python

pytestmark = pytest.mark.slow
START = "import torch\nw = torch.randn(4, requires_grad=True)\n"


def fix(folder, *arguments, status, **environment):
    done = subprocess.run(
        [sys.executable, "-m", "safetrain", "fix", *arguments],
        cwd=folder,
        capture_output=True,
        text=True,
        env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
    )
    assert done.returncode == status, done.stderr
    return done


def script(folder, body, name="train.py"):
    (folder / name).write_text(START + dedent(body))
    return folder / name


def added(done):
    return [line[1:].strip() for line in done.stdout.splitlines() if line.startswith("+") and line[:3] != "+++"]


def test_several_faults_in_an_unseeded_program_take_one_rerun(tmp_path):
    (tmp_path / "layers.py").write_text("def gate(x):\n    y = x.sigmoid()\n    y[0] = 0\n    return y\n")
    train = script(
        tmp_path,
        """
        import random, sys, numpy, layers
        assert (__name__, __spec__, sys.argv) == ("__main__", None, ["train.py", "--size", "3"])
        out = layers.gate(w).exp()
        out += random.random() + numpy.random.rand() + numpy.random.default_rng().random()
        kept = w.tanh()
        kept *= 2  # safetrain: ignore[ST101]
        (out * kept).sum().backward()
        print("the program's own words", w.grad, {"a", "b", "c"})
        """,
    )
    before = train.read_bytes()
    done = fix(tmp_path, "train.py", "--size", "3", status=1)
    assert [line.split(" (")[0] for line in added(done)] == ["y = y.clone()", "out = out +"]
    assert done.stdout.startswith("--- a/layers.py") and "\nthe program's own words" not in done.stdout + done.stderr
    assert "2 of 2 findings" in done.stderr and "executed 2 times" in done.stderr
    assert train.read_bytes() == before
    assert "clone" not in python("-c", "import layers; print(layers.gate.__code__.co_names)", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("before", "after"),
    [
        pytest.param("", "(out * alias).sum().backward()", marks=pytest.mark.long),
        ("", "out.sum().backward(); print(f'mean {alias.mean().item():.3f}')"),
        pytest.param("net = torch.nn.Module(); net.last = alias", "out.sum().backward()", marks=pytest.mark.long),
    ],
    ids=["gradients", "printed output", "final state"],
)
def test_an_alias_that_relies_on_the_write_still_sees_it(before, after, tmp_path):
    train = script(tmp_path, f"out = w.exp()\nalias = out\n{before}\nout += 1\n{after}\n")
    assert added(fix(tmp_path, "--write", "train.py", status=0)) == ["out = w.exp().clone()"]
    assert "out += 1" in train.read_text() and "safetrain" not in train.read_text()


@pytest.mark.long
def test_two_faults_on_one_line_are_patched_for_plain_python(tmp_path):
    train = script(
        tmp_path,
        """
        w.data = torch.tensor([1.0, 2.0, 3.0, 4.0])
        y = w.relu()
        for i in range(1, 4):
            y[i : i + 1].add_(y[i - 1 : i].square())
        y[1].backward()
        print(w.grad.tolist())
        """,
    )
    fix(tmp_path, "--write", "train.py", status=0)
    assert python(train).stdout == "[2.0, 1.0, 0.0, 0.0]\n"  # y[1] = w[1] + w[0] ** 2


@pytest.mark.long
def test_a_program_that_does_not_repeat_gets_no_patch(tmp_path):
    script(tmp_path, "import os\nout = w.exp()\nout *= os.getpid()\nout.sum().backward()\n")
    done = fix(tmp_path, "--write", "train.py", status=2)
    assert not done.stdout and "not repeatable" in done.stderr and "ST101" in done.stderr


def test_a_crash_is_shown_and_gets_no_patch(tmp_path):
    script(tmp_path, "w.exp().add_(1).sum().backward()\nraise KeyError('mine')\n")
    done = fix(tmp_path, "train.py", status=2)
    assert not done.stdout and "KeyError: 'mine'" in done.stderr and "executed 1 time)" in done.stderr


def test_a_library_is_left_alone_and_a_fault_with_several_meanings_is_only_shown(tmp_path):
    library = tmp_path / "site-packages" / "blocks.py"
    library.parent.mkdir()
    library.write_text("def squash(x):\n    return x.tanh().mul_(2)\n")
    script(
        tmp_path,
        """
        import blocks
        optimizer = torch.optim.SGD([w], lr=0.1)
        while True:
            blocks.squash(w).sum().backward()
            optimizer.step()
        """,
    )
    done = fix(tmp_path, "--write", "--steps", "2", "-m", "train", status=1, PYTHONPATH=str(library.parent))
    assert added(done) == ["return x.tanh().mul(2)"] and "mul_" in library.read_text()
    assert "ST301" in done.stderr and "several possible meanings" in done.stderr and "installed package" in done.stderr


def test_children_execute_the_patched_script(tmp_path):
    (tmp_path / "train.py").write_text(
        dedent("""
        import multiprocessing, subprocess, sys

        def work():
            import torch
            torch.randn(3, requires_grad=True).exp().add_(1).sum().backward()

        if __name__ == "__main__" and sys.argv[1:]:
            child = multiprocessing.get_context("spawn").Process(target=work)
            child.start()
            child.join()
        elif __name__ == "__main__":
            subprocess.run([sys.executable, "-u", __file__, "again"], check=True)
        """)
    )
    assert ".exp().add(1)" in added(fix(tmp_path, "train.py", status=1))[0]


@pytest.mark.long
@pytest.mark.parametrize(
    "case",
    sorted(Path(__file__).parents[1].glob("cases/inplace/*.py")),
    ids=lambda case: case.stem,
)
def test_every_inplace_case_is_patched(case, tmp_path):
    (tmp_path / "train.py").write_bytes(case.read_bytes())
    fix(tmp_path, "--write", "train.py", status=0)
    python("train.py", cwd=tmp_path)
