"""The two ways in for hand-written code."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..errors import InputError
from ..findings.codes import known_codes
from ..findings.report import Report
from . import health
from .session import Session
from .snapshot import Snapshot


def start_watching(session: Session) -> None:
    """A loop that we do not own cannot be replayed, so every step of it is watched."""

    def end_step() -> None:
        session.audits.end_step()
        session.audit(session.audits.due or session.audits_every_step)

    session.after_backward, session.always_watches = end_step, True
    session.audit(True)
    session.watch.switch(True)


@contextmanager
def guard(*, ignore: Iterable[str] = ()) -> Iterator[Report]:
    """Train the enclosed code with overwrites repaired; raise `SafeTrainError` before a wrong update."""
    with Session(ignore=known_codes(ignore)) as session:
        for value in gc.get_objects():  # what was built before this line
            if issubclass(type(value), torch.optim.Optimizer) and "param_groups" in vars(value):
                session.ledger.book(value)
            elif issubclass(type(value), nn.parallel.DistributedDataParallel) and "reducer" in vars(value):
                session.replicas.wrappers.add(value)
        start_watching(session)
        yield session.report


def clone_batch(batch: Any) -> Any:
    if isinstance(batch, Tensor):
        return batch.detach().clone().requires_grad_() if batch.requires_grad else batch.clone()
    if type(batch) in (tuple, list):  # the usual containers, which `tree_map_only` takes ten times as long over
        return type(batch)(map(clone_batch, batch))
    if type(batch) is dict:
        return dict(zip(batch, map(clone_batch, batch.values())))
    return batch if isinstance(batch, str | int | float) else tree_map_only(Tensor, clone_batch, batch)


def preflight(model: nn.Module, batch: Any, loss_fn: Callable[[Any, Any], Tensor]) -> Report:
    """Check one forward and backward of `loss_fn(model, batch)`, and leave no trace of it."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError("the preflight would initialise this model's lazy layers; run one forward first")
    parameters = list(model.parameters())
    device = parameters[0].device if parameters else torch.device("cpu")
    where = health.definition_of(loss_fn)
    snapshot = Snapshot([model, batch], device)
    session = Session(stops=False, on_finding=lambda finding: None, root=model)
    session.rehearses = True

    def rehearse() -> None:
        session.audit(True)
        with health.FirstNonFinite(model) as first:
            loss = loss_fn(model, clone_batch(batch))
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            session.raise_finding(health.no_graph(where))
            return
        loss.backward()
        broken = health.broken_gradients(parameters) if health.is_finite(loss) else None
        if broken is None or broken:
            session.raise_finding(health.not_finite(where, first, broken or [], model))

    try:
        with health.stand_ins(parameters), session, torch.enable_grad():
            session.watch.switch(True)
            rehearse()
            if not all(finding.culprit_known for finding in session.report.findings):
                snapshot.restore()
                rehearse()  # this time the suspected tensors are followed line by line
            reached = {id(parameter) for parameter in parameters if parameter.grad is not None}
    finally:
        snapshot.restore()
    health.note_idle_parameters(session.report, model, reached, None)
    session.report.peak_memory = health.peak_memory(device)
    return session.report
