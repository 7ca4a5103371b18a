"""Finishing a backward that autograd refused in a step that nobody was watching.

Rolling back would leave the other ranks waiting in DDP's reducer. So the forward is run again, watched, and if its loss
is bit-equal, its backward supplies the gradients that are still missing.
"""

from contextlib import suppress
from typing import Any, NoReturn

import torch
from lightning import Trainer

from ..findings.finding import Finding
from ..rules import order
from ..rules.doors import clone_batch
from ..rules.internals import EngineCall
from ..rules.patches import Patches
from ..rules.records import same_values
from ..rules.session import Session
from ..rules.sites import capture, locate
from .preflight import loss_of
from .rehearsal import rehearsal
from .step_start import StepStart
from .updates import Updates


class _Reached(BaseException):
    """Carries the repeat of the failed call out of the user's step, past any `except Exception`."""

    def __init__(self, call: EngineCall) -> None:
        self.call = call


class Replay:
    def __init__(self, trainer: Trainer, updates: Updates, helpers: list[Any], start: StepStart) -> None:
        self.trainer, self.updates, self.helpers, self.start = trainer, updates, helpers, start
        self.module = trainer.lightning_module

    def finish(
        self, session: Session, failed: EngineCall, position: int, error: RuntimeError, communicated: bool
    ) -> tuple[()]:
        """`position` counts the backward and `autograd.grad` calls that this step made before the failed one."""
        for node, update, parameter in session.stale_nodes(failed.roots):
            session.stepped_early(update, order.forward_of(node), parameter)
        if communicated:
            self._stop(session, [], error, "its forward talks to other ranks")
        # Where one fault was new, more may be; and the next step might not bear replaying.
        session.repairs.savers |= {None} if session.repairs.needed else set()
        slots = session.ledger.slots()
        finished = {id(slot.parameter) for slot in session.ledger.touched(slots)}
        tracked = {id(slot.parameter) for slot in slots}
        with rehearsal(self.trainer, self.updates, self.helpers, weights=False) as inner:
            repeat = self._run_up_to(inner, position)
            obstacle = self._obstacle(failed, repeat, tracked)
            if repeat is not None:
                wanted = {*map(id, failed.inputs)}
                leaves = [leaf for leaf in order.leaves(repeat.roots) if not wanted or id(leaf) in wanted]
                inner.run_engine = lambda call: call()
                self._backward(repeat, [leaf for leaf in leaves if id(leaf) not in finished], leaves, obstacle)
        findings = inner.report.findings
        session.repairs.learn(inner.repairs)
        if obstacle or not inner.repairs.needed:
            self._stop(session, findings, error, obstacle or "the fault did not show again")
        session.raise_findings(findings)
        return ()

    def _run_up_to(self, inner: Session, position: int) -> EngineCall | None:
        calls = 0

        def intercept(call: EngineCall) -> Any:
            nonlocal calls
            calls += 1
            if calls > position:
                raise _Reached(call)
            return () if call.accumulates else call()

        inner.run_engine = intercept
        gradients = [(parameter, parameter.grad) for parameter in self.module.parameters()]
        for parameter, _ in gradients:  # out of reach of the step's own `zero_grad`
            parameter.grad = None
        self.start.restore()
        try:
            with Patches() as patches, suppress(Exception):
                patches.set(inner.ledger, "fault_in_step", lambda *_: None)  # earlier backwards are left out
                with self.trainer.precision_plugin.train_step_context():
                    loss: Any = loss_of(self.module.training_step(*clone_batch(self.start.arguments)))
                if self.module.automatic_optimization:
                    loss = loss / self.trainer.accumulate_grad_batches
                    self.module.backward(self.trainer.precision_plugin.pre_backward(loss, self.module))
        except _Reached as reached:
            return reached.call
        finally:
            for parameter, gradient in gradients:
                parameter.grad = gradient
        return None

    def _obstacle(self, failed: EngineCall, repeat: EngineCall | None, tracked: set[int]) -> str | None:
        if (
            repeat is None
            or len(repeat.roots) != len(failed.roots)
            or not all(map(same_values, failed.roots, repeat.roots))
        ):
            return "running its forward again gives another loss"
        if not failed.accumulates or failed.create_graph:
            return "the call that failed returns a graph or gradients of its own"
        if order.is_reentrant(order.walk(repeat.roots)):
            return "a reentrant checkpoint hides which gradients are finished"
        strays = [leaf for leaf in order.leaves(failed.roots) if id(leaf) not in tracked]
        persistent = {*map(id, order.leaves(repeat.roots))}
        if any(id(leaf) in persistent or not self.module.automatic_optimization for leaf in strays):
            return "it also computes gradients for tensors that are in no optimizer"
        return None

    @staticmethod
    def _backward(repeat: EngineCall, missing: list[Any], leaves: list[Any], obstacle: str | None) -> None:
        if obstacle is None and missing:
            torch.autograd.backward(repeat.roots, repeat.seeds, inputs=missing)
        else:  # only to name the line
            with suppress(RuntimeError):
                torch.autograd.grad(repeat.roots, leaves, repeat.seeds, allow_unused=True)

    @staticmethod
    def _stop(session: Session, findings: list[Finding], error: RuntimeError, reason: str) -> NoReturn:
        if not findings:
            advice = "run the program under `safetrain check`, which watches every step and names the write"
            label = "a tensor that this backward needs was overwritten"
            findings = [Finding("ST101", locate(capture()), label, advice, notes=[str(error).partition(" Hint:")[0]])]
        for finding in findings:
            finding.repaired = False
            finding.notes.append(f"this step cannot be replayed exactly, because {reason}")
        session.raise_findings(findings)
        raise error
