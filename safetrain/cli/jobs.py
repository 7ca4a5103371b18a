"""What each verb does with a config."""

import argparse
import logging
import os
import signal
import sys
import warnings
from contextlib import ExitStack
from typing import Any

import lightning
from lightning import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from omegaconf import DictConfig, OmegaConf

from ..errors import InputError
from ..training.allocator import keep_freed_memory
from ..training.checkpoint_io import replace_file
from ..training.checkpoints import RunCheckpoints, load_for_evaluation
from ..training.guard_callback import attach_guard
from ..training.ranks import RankLauncher, meet, on_rank_zero
from ..training.signals import Stopped, StopSignals, handled, requeue_slurm_job
from ..training.task import Task
from .outputs import RunOutputs
from .resume import check_resumable
from .run_folder import Run, choose_run, locked
from .schema import build, check_components
from .trainers import build_trainer

NEEDLESS_ADVICE = (
    "does not have many workers",
    "in eval mode at the start",
    "smaller than the logging interval",
    "exists and is not empty",
    "LeafSpec",
    "predict returned None",
    "DistributedSampler. is used",
)


def _quieten_lightning() -> None:
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for advice in NEEDLESS_ADVICE:
        warnings.filterwarnings("ignore", f"(?s).*{advice}")


def _load_checkpoint(verb: str, config: DictConfig, task: LightningModule, checkpoint: str | None) -> None:
    if checkpoint is not None:
        load_for_evaluation(task, checkpoint)
    elif (config.get("model") or {}).get("pretrained") is not True:
        raise InputError(f"`{verb}` needs --checkpoint CKPT")


def _export(config: DictConfig, task: LightningModule, data: Any, formats: list[str] | None) -> None:
    from ..training.export import export

    if not isinstance(task, Task):
        raise InputError("`export` needs a safetrain.Task, which says what the network's inputs are")
    folder = choose_run("export", config.name, config.output_dir).folder
    with locked(folder):
        RunOutputs("export", config, folder).write_config()
        for path in export(task, data, folder, formats):
            print(f"wrote {path}{' (demo)' * config.demo}")


def _claim(verb: str, config: DictConfig, resume: str | None, ranks: int, held: ExitStack) -> Run:
    """Rank 0 chooses the folder, and holds its lock until `held` closes."""
    run = choose_run(verb, config.name, config.output_dir, resume, OmegaConf.to_yaml(config))
    held.enter_context(locked(run.folder))
    if run.checkpoint is not None:
        check_resumable(run.checkpoint, _plain(config), ranks)
    if verb == "fit":
        probe = run.folder / "checkpoints" / ".probe"
        replace_file(probe, lambda file: file.write(b"can checkpoints be written here?"))
        probe.unlink()
    return run


def _plain(config: DictConfig) -> Any:
    return OmegaConf.to_container(config)


def _requeue_signal(trainer: Trainer) -> signal.Signals | None:
    """As in Lightning: SIGUSR1 in a SLURM job, unless a SLURMEnvironment among `trainer.plugins` says otherwise."""
    cluster = trainer._accelerator_connector.cluster_environment
    if "SLURM_JOB_ID" in os.environ and getattr(cluster, "auto_requeue", True):
        return getattr(cluster, "requeue_signal", signal.SIGUSR1)
    return None


def _fit(trainer: Trainer, task: LightningModule, data: LightningDataModule, outputs: RunOutputs, run: Run) -> int:
    if run.checkpoint is None and isinstance(task, Task):
        on_rank_zero(trainer, task.load_pretrained)  # first, so that the others find the download in the cache
        if not trainer.is_global_zero:
            task.load_pretrained()
        task.restart_average()
    signals = StopSignals(_requeue_signal(trainer))
    checkpoints = RunCheckpoints(trainer, run.folder / "checkpoints", _plain(outputs.config), signals)
    trainer.callbacks.extend([outputs.throughput, checkpoints])  # type: ignore[attr-defined]
    attach_guard(trainer).findings_file = run.folder / "findings.json"
    logs = run.folder / "logs"
    trainer.loggers = [CSVLogger(logs, name="csv"), TensorBoardLogger(logs, name="tensorboard"), *trainer.loggers]
    with signals.listening():
        try:
            # Absolute, because Lightning reads a path such as `last` as a keyword.
            trainer.fit(task, datamodule=data, ckpt_path=run.checkpoint and run.checkpoint.absolute())
            if trainer.enable_validation and outputs.validated_at != trainer.global_step:
                trainer.validate(task, datamodule=data, verbose=False)
                checkpoints.save_if_best()
        except Stopped as stop:
            if trainer.is_global_zero:
                print(
                    f"stopped by {stop.signal.name} at step {trainer.global_step}, and saved {checkpoints.last}\n"
                    "to continue, run the same command with --resume",
                    file=sys.stderr,
                    flush=True,
                )
                if stop.signal == signals.requeue_signal:
                    requeue_slurm_job()
            return 128 + stop.signal
        outputs.finish(trainer)
    return 0


def _train_or_evaluate(verb: str, config: DictConfig, task: LightningModule, data: Any, resume: str | None) -> int:
    trainer = build_trainer(config, task, data, [], [])
    if trainer.strategy.root_device.type == "cpu":
        keep_freed_memory()
    meet(trainer)
    with ExitStack() as held:
        run = on_rank_zero(trainer, lambda: _claim(verb, config, resume, trainer.world_size, held))
        if config.trainer.get("default_root_dir") is None:  # or Lightning resumes any hpc_ckpt in the current folder
            trainer._default_root_dir = os.fspath(run.folder)  # type: ignore[attr-defined]
        outputs = RunOutputs(verb, config, run.folder)
        trainer.callbacks.append(outputs)  # type: ignore[attr-defined]
        try:
            if verb == "fit":
                return _fit(trainer, task, data, outputs, run)
            if verb == "predict":
                trainer.predict(task, datamodule=data, return_predictions=False)
            else:
                getattr(trainer, verb)(task, datamodule=data, verbose=False)
        except Exception:
            if isinstance(trainer.strategy.launcher, RankLauncher):
                trainer.strategy.launcher.let_watchers_speak()
            raise
        outputs.finish(trainer)
    return 0


def run(verb: str, config: DictConfig, args: argparse.Namespace) -> int:
    _quieten_lightning()
    check_components(config)
    reads_root = verb in ("fit", "validate", "test") or (verb == "predict" and not config.data.get("predict_path"))
    if reads_root and not config.demo and config.data.get("root", "") is None:
        raise InputError(f"`{verb}` with demo=false uses the full-size model on real data, so it needs data.root")
    # Outside training there is nothing to save, so Ctrl-C ends the process as SIGTERM does.
    with handled({signal.SIGINT: signal.SIG_DFL}):
        lightning.seed_everything(config.seed, verbose=False)
        data, task = build(config, "data"), build(config, "task")
        if verb == "preflight":
            from .preflight import run_preflight

            return run_preflight(config, task, data, args.json)
        if verb != "fit":
            _load_checkpoint(verb, config, task, args.checkpoint)
        if verb == "export":
            _export(config, task, data, args.format)
            return 0
        return _train_or_evaluate(verb, config, task, data, args.resume)
