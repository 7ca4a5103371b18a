"""Running `training_step` so that nothing remains of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from torch.optim import Optimizer

from ..rules.patches import Patches
from ..rules.session import Session
from ..rules.snapshot import Snapshot
from .updates import Updates


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _pretend_step(
    session: Session, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any
) -> Any:
    loss = closure and closure()
    session.before_update(optimizer)
    session.after_update(optimizer)
    return loss


@contextmanager
def rehearsal(trainer: Trainer, updates: Updates, helpers: list[Any], *, weights: bool) -> Iterator[Session]:
    """An audited session in which logs are dropped and steps are checked but not taken. Gradients are the caller's."""
    module, outer = trainer.lightning_module, Session.active
    assert outer is not None
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    states = [optimizer.state for optimizer in trainer.optimizers]
    stateful = [
        module,
        *map(vars, [*trainer.optimizers, *schedulers, updates, *helpers, *filter(None, [updates.scaler])]),
    ]
    datamodule = getattr(trainer, "datamodule", None)
    snapshot = Snapshot(stateful, module.device, weights=weights, skip=[trainer, datamodule, *states])
    session = Session(stops=False, on_finding=_do_nothing, root=module)
    session.rehearses = True
    session.saved.suspects = outer.saved.suspects
    try:
        with Patches() as patches, session:
            for name in ("log", "print"):
                patches.set(LightningModule, name, _do_nothing)
            patches.set(trainer, "callbacks", [])
            patches.set(trainer, "_loggers", [DummyLogger() for _ in trainer.loggers])
            patches.set(trainer, "should_stop", trainer.should_stop)
            patches.set(trainer.strategy, "pre_backward", _do_nothing)  # it would arm DDP's reducer
            for optimizer, wrapper in zip(trainer.optimizers, trainer.strategy._lightning_optimizers):
                session.ledger.book(optimizer)
                pretend: Any = partial(_pretend_step, session, optimizer)
                pretend._wrapped_by_lr_sched = optimizer._opt_called = True  # type: ignore[attr-defined]
                patches.set(optimizer, "step", pretend)
                patches.set(wrapper, "_on_before_step", _do_nothing)
                patches.set(wrapper, "_on_after_step", _do_nothing)
            updates.adopt(session)
            session.audit(True)
            session.watch.switch(True)
            yield session
    finally:
        snapshot.restore()
