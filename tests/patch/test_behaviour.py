"""What counts as the same run."""

import pytest
import torch

from safetrain.findings.report import Report
from safetrain.patch.behaviour import Run
from safetrain.program.launch import Outcome
from safetrain.program.recorder import fingerprint


def run(*tensors, stdout="", stderr=""):
    values = [["0", "the gradients", [fingerprint(tensor) for tensor in tensors]]]
    return Run(Outcome(0, Report(), True, False, values), stdout, stderr)


def test_rounding_is_tolerated():
    torch.manual_seed(0)
    a, b = torch.randn(64, 512), torch.randn(512, 64)
    reordered = a.flip(1) @ b.flip(0)
    assert not torch.equal(a @ b, reordered)
    assert run(a @ b).computed_otherwise(run(reordered)) is None


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * 1.0001,
        lambda x: x.t(),
        lambda x: -x,
        lambda x: x.roll(1, 0),
        lambda x: x.flatten(),
        lambda x: x.double(),
        lambda x: x.index_put((torch.tensor(3), torch.tensor(4)), torch.tensor(0.0)),
        lambda x: x.index_put((torch.tensor(3), torch.tensor(4)), torch.tensor(torch.nan)),
        lambda x: None,
    ],
)
def test_anything_more_is_a_difference(change):
    torch.manual_seed(0)
    x = torch.randn(32, 32)
    assert run(x).computed_otherwise(run(change(x))) == "a difference in the gradients"


def test_every_kind_of_tensor_equals_itself():
    x = torch.eye(3)
    kinds = [x.to_sparse(), x.bool(), x.bfloat16(), x.cfloat().conj(), x / 0, x[:0], x.to("meta"), None]
    assert run(*kinds).computed_otherwise(run(*kinds)) is None


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("loss 0.123456", "loss 0.123457", True),
        ("12:00:01 loss 0.5 in 3.2s, 81 img/s", "12:00:09 loss 0.5 in 2.9s, 90 img/s", True),
        ("rank 0 0.5\nrank 1 0.7", "rank 1 0.7\nrank 0 0.5", True),
        ("\r 10%|# | 3.1it/s\r100%|##| 3.0it/s", "\r100%|##| 9.0it/s", True),
        ("accuracy 0.81", "accuracy 0.82", False),
        ("hits 7", "hits 8", False),
        ("loss 0.5", "loss nan", False),
        ("cat", "dog", False),
        ("done", "done\ndone", False),
    ],
)
def test_printed_output(first, second, same):
    assert (not run(stdout=first).printed_otherwise(run(stdout=second))) == same


def test_logged_numbers_count_and_warnings_do_not():
    assert run(stderr="INFO mean 0.25").printed_otherwise(run(stderr="INFO mean 0.75"))
    assert not run(stderr="a.py:3: Warning\n  x += y").printed_otherwise(run(stderr="a.py:4: Warning\n  x = x + y"))


def test_only_what_varies_by_itself_is_excused():
    reference = run(stdout="pid 11 loss 0.5\nsaved /tmp/abc")
    reference.unstable.update(reference.printed_otherwise(run(stdout="pid 12 loss 0.5\nsaved /tmp/def")))
    assert not reference.printed_otherwise(run(stdout="pid 13 loss 0.5\nsaved /tmp/ghi"))
    assert reference.printed_otherwise(run(stdout="pid 13 loss 0.6\nsaved /tmp/ghi"))
