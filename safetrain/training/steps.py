"""The guard around each training iteration. A correct step runs with no hook on any operator, audits aside."""

from collections.abc import Callable
from typing import Any

from lightning import Trainer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..rules import health, internals, overwrites
from ..rules.internals import EngineCall
from ..rules.patches import Patches
from ..rules.savers import SaverWatch
from ..rules.session import Session
from .manual import ManualUpdates
from .preflight import Inspection, run_preflight
from .replay import Replay
from .schedulers import SchedulerHold
from .step_start import StepStart
from .updates import Updates


class GuardedSteps:
    def __init__(self, trainer: Trainer, session: Session) -> None:
        self.trainer, self.session, self.module = trainer, session, trainer.lightning_module
        self.updates = Updates(trainer, getattr(self.module, "check_gradients", False))
        self.manual = ManualUpdates(trainer, self.updates)
        self.schedulers = SchedulerHold(trainer, self.updates)
        self.inspection: Inspection | None = Inspection(trainer, self.updates)
        """None once the preflight is done."""
        self._helpers = [self.manual, self.schedulers]
        self._start = StepStart(self.module, self.module.device)
        self._communicates = False
        self._calls = self._collectives = 0
        self._in_step = False
        self._savers: SaverWatch | None = None

    def install(self, patches: Patches) -> None:
        trainer, loop = self.trainer, self.trainer.fit_loop.epoch_loop
        for optimizer in trainer.optimizers:
            self.session.ledger.book(optimizer)
        self.session.run_engine = self._run_engine
        self.updates.adopt(self.session)
        self.updates.install(patches)
        self.schedulers.install(patches)
        patches.wrap(loop.automatic_optimization, "run", self._iteration)
        patches.wrap(loop.manual_optimization, "run", self._iteration)
        # Not on the module, which must stay fit to copy and pickle. Under DDP, after its buffer broadcast.
        if isinstance(trainer.model, DistributedDataParallel):
            self.session.replicas.wrappers.add(trainer.model)
            patches.wrap(trainer.model, "_run_ddp_forward", self._training_step)
        else:
            patches.wrap(trainer.strategy, "training_step", self._training_step)

    def preflight(self, dummy_batch: Callable[[], Any]) -> None:
        assert self.inspection is not None
        findings = run_preflight(self.trainer, self.inspection, self._helpers, dummy_batch)
        self._conclude_inspection()
        self.session.raise_findings(findings)

    def _conclude_inspection(self) -> None:
        assert self.inspection is not None
        self.inspection.conclude(self.session)
        self.inspection = None

    def _iteration(self, run: Callable[..., Any], *args: Any) -> Any:
        session, updates = self.session, self.updates
        self.schedulers.start_iteration()
        updates.moved.clear()
        session.audits.start_step()
        audit = session.audits.due or self.inspection is not None or session.audits_every_step
        # A step that could not be replayed after a fault is watched beforehand.
        savers = self._savers_to_watch() if session.repairs.needed else None
        watched = audit or session.reentrant or self._communicates or (session.repairs.needed and savers is None)
        session.audit(audit)
        session.watch.narrow(None if watched or savers is None else frozenset(session.repairs.writers))
        if watched:
            session.watch.switch(True)
        elif savers is None:
            session.watch.rest()
        session.may_hold_old_graph = session.retains_graphs
        try:
            with Patches() as stack:
                if savers is not None and not watched:
                    savers.install(stack)
                if self.inspection is not None or any(updates.skips_in_a_row.values()):
                    updates.first_non_finite = stack.enter_context(health.FirstNonFinite(self.module))
                output = run(*args)
            self.manual.end_iteration()
            updates.end_iteration()
        finally:
            session.watch.switch(False)
        if self.inspection is not None and self.inspection.backwards:
            self._conclude_inspection()
        if audit:  # the module may have gained layers or buffers
            self._start, self._savers = StepStart(self.module, self.module.device), None
        session.audits.end_step()
        return output

    def _savers_to_watch(self) -> SaverWatch | None:
        """None if the repair takes a watch over the whole step."""
        session = self.session
        if session.watch.foreign_hooks_seen or session.saved.suspects:
            return None
        if self._savers is None or self._savers.savers != session.repairs.savers:
            self._savers = SaverWatch(session.watch, self.module, frozenset(session.repairs.savers))
        return self._savers if self._savers.is_complete else None

    def _training_step(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.trainer.training:
            return run(*args, **kwargs)
        self._start.buffers.take()
        if not self.session.watch.on:
            self._start.take(args)
        self._calls, self._collectives, self._in_step = 0, internals.collectives_so_far(), True
        try:
            return run(*args, **kwargs)
        except RuntimeError as error:
            if "returns multiple views" in str(error) and not self.session.watch.on:
                self.session.raise_finding(overwrites.piece_refused(error))
            raise
        finally:
            self._note_collectives()
            self._in_step = False

    def _note_collectives(self) -> None:
        """Only up to the first backward, after which the gradients' own averaging is in the count."""
        if self._in_step and not self._calls:
            self._communicates |= internals.collectives_so_far() != self._collectives

    def _run_engine(self, call: EngineCall) -> Any:
        session = self.session
        self._note_collectives()
        self._calls += 1
        try:
            if self.inspection is not None:
                result = self.inspection.run(session, self.updates.first_non_finite, call)
            else:
                result = call()
        except RuntimeError as error:
            if internals.OVERWRITE_ERROR not in str(error) or session.watch.on or not self.trainer.training:
                raise
            replay = Replay(self.trainer, self.updates, self._helpers, self._start)
            result = replay.finish(session, call, self._calls - 1, error, self._communicates)
        if call.accumulates and not all(health.is_finite(root) for root in call.roots if isinstance(root, Tensor)):
            self.updates.loss_was_not_finite = True
            self._start.buffers.restore(only_non_finite=True)
        return result
