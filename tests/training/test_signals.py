"""Signals, killed ranks and launchers."""

import os
import signal
import subprocess
import sys

import pytest
from training.long_runs.launching import Job, assert_same_run, command, fit, free_port, load, send, srun

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "to", "rank"),
    [("SIGTERM", "rank", 0), ("SIGTERM", "rank", 1), ("SIGTERM", "workers", 1), ("SIGINT", "group", "null")],
)
def test_a_signal_to_any_process_saves_and_stops_every_rank(tmp_path, name, to, rank):
    settings = ["output_dir=run", "data.num_workers=1", "trainer.max_epochs=100", send(name, 2, to=to, rank=rank)]
    output = fit(tmp_path, "toy", *settings, ranks=2, status=128 + signal.Signals[name])
    assert output.count(f"stopped by {name}") == 1 and "Traceback" not in output
    # A worker passes the signal on in its own time.
    assert load(tmp_path / "run")["global_step"] in (range(3, 600) if to == "workers" else [3])


def test_the_workers_of_a_plain_loader_outlive_the_signal_too(tmp_path):
    fit(tmp_path, "own", "output_dir=run", "data.num_workers=2", send("SIGTERM", 0, to="group"), status=143)
    assert load(tmp_path / "run")["global_step"] == 1


def test_a_signal_does_not_wait_for_a_validation_to_end(tmp_path):
    fit(tmp_path, "toy", "output_dir=run", send("SIGTERM", 6, rank=1, during="validation"), ranks=2, status=143)
    assert load(tmp_path / "run")["global_step"] == 6 and not (tmp_path / "run/checkpoints/best.ckpt").exists()


def test_a_later_second_ctrl_c_ends_a_step_that_hangs(tmp_path):
    job = Job(tmp_path, "toy", "trainer.callbacks={_target_:toys.Spoil,what:pause,step:1}")
    job.wait_until((tmp_path / "paused").exists)
    while job.ranks[0].is_alive():
        os.kill(job.ranks[0].pid, signal.SIGINT)
        job.ranks[0].join(0.5)
    job.finish(130)


def test_an_exception_on_one_rank_ends_both_and_is_shown_once(tmp_path):
    spoil = "trainer.callbacks={_target_:toys.Spoil,what:raise,step:7}"
    output = fit(tmp_path, "toy", "output_dir=run", spoil, ranks=2, status=1)
    assert output.count("KeyError: 'a bug on one rank'") == 1 and "rank 1" in output
    assert load(tmp_path / "run")["global_step"] == 6


def test_slurm_requeues_and_the_same_command_continues_in_one_folder(tmp_path):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" >> requests\n')
    (tmp_path / "scontrol").chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    launch = {"ranks": 2, "nodes": 2, "launcher": srun}
    arguments = ["toy", send("SIGUSR1", 3)]
    fit(tmp_path, *arguments, environment=path, status=128 + signal.SIGUSR1, **launch)
    assert (tmp_path / "requests").read_text() == "requeue 77\n"
    assert "at step 4" in fit(tmp_path, *arguments, environment={**path, "SLURM_RESTART_COUNT": 1}, **launch)
    (folder,) = (tmp_path / "runs/toy").iterdir()
    assert load(folder)["global_step"] == 18


def test_two_nodes_of_two_ranks_need_no_settings_and_a_refusal_reaches_all(tmp_path):
    fit(tmp_path, "toy", "trainer.max_steps=1", ranks=4, nodes=2)
    (folder,) = (tmp_path / "runs/toy").iterdir()
    assert len(load(folder)["safetrain"]["ranks"]) == 4
    output = fit(tmp_path, "toy", f"output_dir={folder}", ranks=2, nodes=2, status=2)
    assert output.count("already holds a run") == 1


def test_a_setting_that_contradicts_the_launcher_is_refused(tmp_path):
    assert "trainer.devices is 3, but torchrun makes it 2" in fit(
        tmp_path, "toy", "trainer.devices=3", ranks=2, status=2
    )


def start(folder, *arguments, launcher=(), **variables):
    """Returns once no process of the job is left to hold its output open."""
    program = [sys.executable, *launcher, "-m", "safetrain", *command("toy", "output_dir=run", *arguments)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "TMPDIR": str(folder), **variables}
    return subprocess.run(program, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)


def test_ranks_that_safetrain_starts_in_a_single_slurm_task_stop_cleanly(tmp_path):
    slurm = {name: str(value) for name, value in srun(0, 1, 1).items()}
    done = start(tmp_path, "trainer.devices=2", send("SIGTERM", 2, rank=1), **slurm)
    assert done.returncode == 143 and "error" not in done.stderr.lower(), done.stderr
    assert load(tmp_path / "run")["global_step"] == 3 and len(load(tmp_path / "run")["safetrain"]["ranks"]) == 2


@pytest.mark.parametrize("rank", [1, pytest.param(0, marks=pytest.mark.long)])
def test_a_killed_rank_ends_the_job(tmp_path, rank):
    done = start(tmp_path, "trainer.devices=2", send("SIGKILL", 7, rank=rank))
    if rank:
        assert done.returncode == 137 and "rank 1 was killed by SIGKILL" in done.stderr, done.stderr
        assert "Traceback" not in done.stderr
    else:
        assert done.returncode == -signal.SIGKILL
    assert load(tmp_path / "run")["global_step"] == 6


@pytest.mark.long
def test_torchrun_itself(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--max-restarts=1"]
    done = start(tmp_path, send("SIGTERM", 7), launcher=[*launcher, f"--master-port={free_port()}"])
    assert done.returncode == 0 and "resuming run/checkpoints/last.ckpt at step 8" in done.stderr, done.stderr
    assert load(tmp_path / "run")["global_step"] == 18


def test_a_loader_worker_that_hangs_inside_fork_is_replaced(tmp_path):
    settings = ["data.num_workers=1", "trainer.max_epochs=1"]
    fit(tmp_path, "toy", *settings, "output_dir=plain", ranks=2)
    stuck = "trainer.callbacks={_target_:toys.StuckForks}"
    Job(tmp_path, "toy", *settings, "output_dir=stuck", stuck, ranks=2).finish(timeout=120)
    assert_same_run(tmp_path / "plain", tmp_path / "stuck")
