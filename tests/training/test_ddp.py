from pathlib import Path

import pytest
import torch
from support import python

pytestmark = pytest.mark.slow

PROGRAM = Path(__file__).with_name("ddp_program.py")
SCENARIOS = [
    "correct_modules_are_bit_identical",
    "a_late_overwrite_on_one_rank_is_repaired",
    "a_forward_with_a_collective_is_repaired_too",
    "validation_counts_each_sample_once",
    "safe_update_averages_paths_that_differ_by_rank",
    "averaging_by_hand_is_accepted",
    "bypassing_the_average_stops",
]


@pytest.fixture(autouse=True)
def _support_on_the_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PROGRAM.parents[1]))


def torchrun(ranks, accelerator, *scenarios, **options):
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    return python(*launcher, PROGRAM, ranks, accelerator, *scenarios, **options).stdout


@pytest.mark.parametrize("ranks", [2, 3])
def test_cpu_ranks(ranks):
    assert torchrun(ranks, "cpu", *SCENARIOS).count("passed ") == len(SCENARIOS)


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus():
    assert torchrun(2, "cuda", *SCENARIOS).count("passed ") == len(SCENARIOS)


def test_a_stop_on_one_rank_ends_all_with_one_message():
    output = python(PROGRAM, 2, "cpu", "stop_on_the_last_rank", status=1, timeout=200).stdout
    assert output.count("error[ST101]") == 1 and "on rank 1" in output and "Connection" not in output
