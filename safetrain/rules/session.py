"""One guarded stretch of training: it hears every backward, clear, clip and step, and asks each rule."""

import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from ..errors import SafeTrainError
from ..findings.finding import Finding
from ..findings.render import render
from ..findings.report import Report
from . import by_hand, internals, order
from .audits import AuditSchedule
from .gradient_findings import names_of, never_cleared
from .gradients import Backward, Ledger
from .internals import EngineCall, outside_compile
from .patches import Patches
from .records import Record, Update, Write
from .repairs import Repairs
from .replicas import Replicas
from .routine import Routine
from .saved import SavedTensors
from .scaler import ScalerRules
from .sites import Stack, capture
from .steps import StepHooks
from .watch import Watch

TRAINING_COPY_ALLOWANCE = 8 * 2**20
DIAGNOSIS_COPY_ALLOWANCE = 2**30


def announce(finding: Finding) -> None:
    if finding.repaired:
        print(f"\n{render(finding, training=True)}\n", file=sys.stderr, flush=True)


class Observer(Protocol):
    """Hears from every session of the process, nested ones too."""

    def on_finding(self, finding: Finding) -> None: ...
    def on_backward(self, roots: Sequence[Any]) -> None: ...
    def on_step(self, optimizer: Optimizer) -> None: ...
    def on_transform(self) -> None:
        """A backward inside `torch.func` or the compiler, which autograd's own check covers."""


class Session:
    """With `stops` false, a fault is recorded and the program goes on: for diagnosis, never for training."""

    active: ClassVar["Session | None"] = None
    observers: ClassVar[list[Observer]] = []

    def __init__(
        self,
        *,
        ignore: Iterable[str] = (),
        stops: bool = True,
        on_finding: Callable[[Finding], None] = announce,
        root: nn.Module | None = None,
    ) -> None:
        self.ignore, self.stops, self.on_finding, self.root = frozenset(ignore), stops, on_finding, root
        self.report = Report()
        self.ledger = Ledger()
        self.routine = Routine(self.ledger)
        self.scaler = ScalerRules(self.ledger, self.raise_finding)
        self.scaler.root = root
        self.replicas = Replicas(self.ledger)
        self.saved = SavedTensors(self)
        self.watch = Watch(self.saved)
        self.steps = StepHooks(self.before_update, self.after_update)
        self.audits = AuditSchedule()
        self.repairs = Repairs(root, self.raise_findings)
        self.reentrant = self.retains_graphs = self.audits_every_step = False
        self.always_watches = False
        self.rehearses = False
        """If so, its owner decides what becomes of its findings, and observers hear nothing of it."""
        self.may_hold_old_graph = False
        """Whether an unwatched backward is worth a walk of its graph."""
        self.run_engine: Callable[[EngineCall], Any] = lambda call: call()
        """An owner may replace this, to look at a backward or to finish one that fails."""
        self.after_backward: Callable[[], None] = lambda: None
        self._backward = Stack(())
        self._update: Update | None = None
        self._newest_update: Update | None = None
        self._patches = Patches()
        self._outer: Session | None = None
        self._was_watching = self._has_no_optimizer = False

    def __enter__(self) -> "Session":
        """A session inside another takes over from it until it ends."""
        self._outer, Session.active = Session.active, self
        if self._outer is not None:
            self.ignore |= self._outer.ignore
            self.audits_every_step = self._outer.audits_every_step
            self.stops &= not self.audits_every_step
            self._outer._was_watching = self._outer.watch.on
            self._outer._patches.close()
        self._install()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._patches.close()
        self.repairs.report()  # from a tensor that was unpacked outside any backward
        Session.active = self._outer
        for finding in self.report.findings:
            if not finding.culprit_known:
                self.on_finding(finding)
        if self._outer is not None:
            if not self.rehearses:
                self._outer.report.extend(self.report.findings)
            self._outer._install()
            self._outer.watch.switch(self._outer._was_watching)

    def _install(self) -> None:
        def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
            self._patches.wrap(owner, name, outside_compile(around))

        wrap(*internals.ENGINE, self._engine)
        wrap(Optimizer, "__init__", self._construct_optimizer)
        wrap(Optimizer, "zero_grad", self._zero_grad)
        wrap(nn.Module, "zero_grad", self._zero_grad)
        wrap(nn.parallel.DistributedDataParallel, "__init__", self.replicas.construct)
        wrap(*internals.CLIP_BY_NORM, self._clip)
        wrap(nn.utils, "clip_grad_value_", self._clip_by_value)
        for name in ("scale", "get_scale", "step", "update"):
            wrap(torch.amp.GradScaler, name, getattr(self.scaler, name))
        wrap(torch.amp.GradScaler, "unscale_", self.scaler.unscale)
        self._patches.callback(self.ledger.listening.close)
        self.steps.install(self._patches)
        for owner, name in internals.optimizer_kernels():
            self._patches.wrap(owner, name, self._update_weights)
        self.watch.install(self._patches)

    def _clip_by_value(
        self, original: Callable[..., Any], parameters: Any, clip_value: float, *args: Any, **kwargs: Any
    ) -> Any:
        return self._clip(original, parameters, clip_value, *args, **kwargs)

    def _clip(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.routine.awaits_step and not self.scaler.in_use:
            return original(*args, **kwargs)
        return self.scaler.clip(original, *args, **kwargs)

    def _update_weights(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """`before_update` has accounted for these writes, so they may pass under the kernels that watch."""
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or not self.saved.updating:
            return original(*args, **kwargs)
        with internals.below_autograd():
            return original(*args, **kwargs)

    def audit(self, on: bool) -> None:
        allowance = DIAGNOSIS_COPY_ALLOWANCE if self.audits_every_step else TRAINING_COPY_ALLOWANCE
        self.saved.auditing, self.saved.copy_allowance = on, allowance

    def raise_finding(self, finding: Finding) -> None:
        self.raise_findings([finding])

    def raise_findings(self, findings: Iterable[Finding]) -> None:
        """Record those that are not silenced, and stop unless all of them are repaired."""
        findings = [item for item in findings if item.code not in self.ignore and not item.culprit.silences(item.code)]
        for finding in findings:
            if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
                finding.ranks = [distributed.get_rank()]
            if self.report.add(finding):
                for observer in () if self.rehearses else self.observers:
                    observer.on_finding(finding)
                if finding.culprit_known or not finding.repaired:
                    self.on_finding(finding)
        if self.stops and (fatal := Report().extend(item for item in findings if not item.repaired)):
            raise stop_error(fatal)

    def overwritten(self, record: Record, current: Tensor, *, visible: bool) -> None:
        if record.copy is None and visible and self.watch.operators is not None:
            raise RuntimeError(f"a tensor {internals.OVERWRITE_ERROR}")  # as autograd would, so that it is replayed
        missed_before = self.saved.auditing and self.audits.has_gaps and not (record.write and self.always_watches)
        finding = self.repairs.note_overwrite(record, current, visible, self._backward, missed_before)
        if finding is not None and record.copy is None and self.stops:
            self.repairs.report()
            raise stop_error([finding])  # silencing a finding does not license a wrong gradient

    def piece_written(self, piece: Tensor, write: Write) -> None:
        self.repairs.note_piece(piece, write)

    def applied_again(self, backward: Stack) -> None:
        if self._has_no_optimizer:
            self.raise_finding(never_cleared(capture(), backward))

    def clamped(self, tensor: Tensor) -> None:
        self.scaler.clamped(tensor)

    def stepped_early(self, update: Update, forward: Stack | None, parameter: Tensor | None = None) -> None:
        if update.happened:
            self.repairs.report()
            weight = None if parameter is None or self.root is None else names_of([parameter], self.root).strip("`")
            self.raise_finding(order.stepped_early(update, forward, self._backward, self.root, weight))

    def _construct_optimizer(
        self, original: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> None:
        original(optimizer, *args, **kwargs)
        self.ledger.book(optimizer)

    def _zero_grad(self, original: Callable[..., None], owner: Any, *args: Any, **kwargs: Any) -> None:
        in_routine = self.routine.is_on and not self.routine.awaits_step
        if in_routine:
            original(owner, *args, **kwargs)
            if self._may_skip_the_ledger and self.routine.begin_if_clear():
                return
        slots = self.ledger.slots(owner.parameters()) if isinstance(owner, nn.Module) else self.ledger.book(owner).slots
        here = capture()
        if not in_routine:
            self.ledger.before_clear(slots, here)
            original(owner, *args, **kwargs)
        self.ledger.after_clear(slots, here)
        if self._may_skip_the_ledger and len(slots) == len(self.ledger.slots()):
            self.routine.begin_if_clear()

    @property
    def _may_skip_the_ledger(self) -> bool:
        return not (self.saved.auditing or self.scaler.in_use)

    def stale_nodes(self, roots: Sequence[Any]) -> list[tuple[Any, Update, Tensor]]:
        if self._newest_update is None or self.watch.other_threads_build_graphs:
            return []
        return list(order.stale_nodes(roots, self.ledger.last_update, self._newest_update))

    def _engine(
        self,
        original: Callable[..., Any],
        roots: Any,
        seeds: Any,
        retain: bool,
        create: bool,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        run = EngineCall(original, tuple(roots), seeds, retain, create, *args)._replace(options=kwargs)
        if internals.is_tracing():
            for observer in () if self.rehearses else self.observers:
                observer.on_transform()
            return run()
        if internals.in_backward():
            self.reentrant = True
            newest = self._newest_update
            if newest and (update := order.stale_recomputation(roots, self.ledger.last_update, newest)):
                self.stepped_early(update, order.forward_of(internals.running_node()))
            return run()

        self.saved.updating = False
        self._backward = capture()
        self.retains_graphs |= retain and not create
        backward = Backward(self._backward, kwargs["accumulate_grad"], self.scaler.is_scaled(roots, seeds))
        if backward.accumulates and not (self._may_skip_the_ledger and self.routine.takes_backward()):
            self.ledger.refresh(self.ledger.slots(), before_backward=True)
            if self._has_no_optimizer:
                by_hand.before_backward(order.leaves(roots), backward.stack)
        self.ledger.latest = backward
        known = order.walk(roots) if create and not getattr(roots[0], "is_cpu", True) else None
        collectives = self.replicas.collectives()
        alarms = []
        if self.may_hold_old_graph or self.saved.older_graph_is_alive():
            for node, update, parameter in self.stale_nodes(roots):
                alarms.append(
                    node.register_prehook(partial(self._run_stale_node, update, order.forward_of(node), parameter))
                )
        try:
            result = self.run_engine(run)
        except BaseException:
            self.routine.leave()
            raise
        finally:
            for alarm in alarms:
                alarm.remove()
            self.repairs.report()
        if known is not None:
            order.date_new_nodes(result or [slot.parameter.grad for slot in self.ledger.slots()], known)
        if backward.accumulates:
            backward.averaged = self.replicas.collectives() != collectives
            self._note_gradients(backward, roots)
        self.saved.after_backward()
        self.after_backward()
        for observer in () if self.rehearses else self.observers:
            observer.on_backward(roots)
        return result

    def _note_gradients(self, backward: Backward, roots: Sequence[Any]) -> None:
        if self.routine.is_on:
            self.routine.backward = backward
            return
        self.ledger.after_backward(self.ledger.slots(), backward)
        self._has_no_optimizer = not backward.reach
        if self._has_no_optimizer:
            by_hand.after_backward(order.leaves(roots))

    def _run_stale_node(self, update: Update, forward: Stack | None, parameter: Tensor, gradients: Any) -> None:
        self.stepped_early(update, forward, parameter)

    def before_update(self, optimizer: Optimizer) -> None:
        here = capture()
        in_routine = self.routine.takes_step(optimizer) and self.replicas.averaged(self.routine.backward)
        slots = (self.ledger.books[optimizer] if in_routine else self.ledger.book(optimizer)).slots
        # A step from a gradient hook sees only part of its backward.
        if slots and not in_routine and not internals.in_backward():
            finding = (
                self.ledger.fault_in_step(optimizer, here, self.root)
                or self.scaler.fault_in_step(optimizer, here)
                or self.replicas.fault_in_step(slots, here)
            )
            if finding is not None:
                self.raise_finding(finding)
        self._update = Update(
            here, internals.sequence_number(), threading.get_ident(), getattr(optimizer, "found_inf", None)
        )
        self.saved.before_update((slot.parameter for slot in slots if slot.parameter.grad is not None), self._update)
        self.saved.updating = True

    def after_update(self, optimizer: Optimizer) -> None:
        update: Any = self._update
        self.saved.updating, self._newest_update = False, update
        if self.routine.awaits_step:
            stepped = self.routine.after_update(optimizer, update)
        else:
            self.ledger.after_update(optimizer, update.stack, update)
            stepped = [slot.parameter for slot in self.ledger.book(optimizer).slots if slot.update is update]
        # A cast that autocast has cached outlives the step too, with no saved tensor to show it.
        self.may_hold_old_graph |= not self.watch.on or torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled()
        if not self.watch.on and update.happened:
            # Fused kernels and `.data` leave the version alone; with it raised, autograd's own check holds.
            torch.autograd.graph.increment_version(stepped)
        for observer in () if self.rehearses else self.observers:
            observer.on_step(optimizer)


def stop_error(findings: Sequence[Finding]) -> SafeTrainError:
    text = "\n\n".join(map(render, findings))
    return SafeTrainError(f"\n{text}\n\ntraining stopped (more: `safetrain explain {findings[0].code}`)", findings)
