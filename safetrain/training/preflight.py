"""One checked forward and backward for each phase of the step, before training starts."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor

from ..findings.finding import Finding
from ..rules import health, order
from ..rules.gradients import parameters_of
from ..rules.internals import EngineCall
from ..rules.patches import Patches
from ..rules.session import Session
from .phase import Phase
from .rehearsal import rehearsal
from .updates import Updates


def loss_of(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, Tensor) else None


def find_dummy_batch(module: Any, datamodule: Any) -> Callable[[], Any] | None:
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):  # a rehearsal would initialise them
        return None
    return getattr(module, "dummy_batch", None) or getattr(datamodule, "dummy_batch", None)


class Inspection:
    """The preflight's own questions, asked at each backward of a rehearsed step or of the first real one."""

    def __init__(self, trainer: Trainer, updates: Updates) -> None:
        self.trainer, self.updates, self.module = trainer, updates, trainer.lightning_module
        self.reached: set[int] = set()
        self.backwards = 0
        self._step = health.definition_of(self.module.training_step)

    def run(self, session: Session, first: health.FirstNonFinite | None, call: EngineCall) -> Any:
        losses = [root for root in call.roots if isinstance(root, Tensor)]
        if not all(loss.requires_grad for loss in losses):
            session.raise_finding(health.no_graph(self._step))
            return () if call.accumulates else call()
        self.reached.update(map(id, order.leaves(call.roots)))
        result = call()
        self.backwards += call.accumulates
        self.reached.update(id(parameter) for parameter in self.module.parameters() if parameter.grad is not None)
        broken = health.broken_gradients(self.module.parameters()) if all(map(health.is_finite, losses)) else None
        if broken is None or broken:
            if self.updates.scaler is None:
                session.raise_finding(health.not_finite(self._step, first, broken or [], self.module))
            elif broken is None:  # overflowing gradients are how the scaler finds its scale
                session.report.note("the first loss is not finite in float16, so its step is skipped")
        return result

    def conclude(self, session: Session) -> None:
        optimized = {id(parameter) for optimizer in self.trainer.optimizers for parameter in parameters_of(optimizer)}
        health.note_idle_parameters(session.report, self.module, self.reached, optimized)
        session.report.peak_memory = health.peak_memory(self.module.device)


def _enter_phase(trainer: Trainer, phase: Phase, patches: Patches) -> None:
    loop = trainer.fit_loop.epoch_loop
    for counter in ("processed", "completed"):
        patches.set(trainer.fit_loop.epoch_progress.current, counter, phase.epoch)
    patches.set(loop.automatic_optimization.optim_progress.optimizer.step.total, "completed", phase.global_step)
    patches.set(loop.manual_optimization.optim_step_progress.total, "completed", phase.global_step)
    if phase.prepare is not None:
        phase.prepare()


def _rehearse(trainer: Trainer, phase: Phase, dummy_batch: Callable[[], Any]) -> None:
    module, plugin = trainer.lightning_module, trainer.precision_plugin
    with Patches() as patches, torch.enable_grad():
        _enter_phase(trainer, phase, patches)
        batch = module._on_before_batch_transfer(plugin.convert_input(dummy_batch()))
        batch = trainer.strategy.batch_to_device(batch)
        arguments = trainer.fit_loop.epoch_loop._build_kwargs(OrderedDict(), batch, phase.batch_idx).values()
        with plugin.train_step_context():
            loss = loss_of(module.training_step(*arguments))
        if module.automatic_optimization and loss is not None:
            module.backward(loss)


def run_preflight(
    trainer: Trainer, inspection: Inspection, helpers: list[Any], dummy_batch: Callable[[], Any]
) -> list[Finding]:
    module, session = trainer.lightning_module, Session.active
    assert session is not None
    findings: list[Finding] = []
    phases = list(getattr(module, "preflight_phases", lambda: [Phase("training")])())
    for phase in phases:
        for _ in range(2):  # a second time only to follow, line by line, a tensor whose writer is still unknown
            with ExitStack() as stack:
                inner = stack.enter_context(rehearsal(trainer, inspection.updates, helpers, weights=True))
                stack.enter_context(health.stand_ins(module.parameters()))
                first = stack.enter_context(health.FirstNonFinite(module))
                inner.run_engine = partial(inspection.run, inner, first)
                _rehearse(trainer, phase, dummy_batch)
            if all(finding.culprit_known for finding in inner.report.findings):
                break
        for finding in inner.report.findings:
            finding.notes += [f"found in the phase `{phase.name}`"] * (len(phases) > 1)
        findings += inner.report.findings
        session.report.notes += inner.report.notes
        session.repairs.learn(inner.repairs)
    return findings
