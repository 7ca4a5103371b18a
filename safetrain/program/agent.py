"""The guard inside one process of an unchanged program."""

import atexit
from typing import Any

from ..findings.finding import Finding
from ..rules.doors import start_watching
from ..rules.session import Session, announce
from .mailbox import Mailbox, own_mailbox


class StepLimitReached(SystemExit):
    """Unwinds the program as `sys.exit(0)` would."""


class Agent:
    def __init__(self, mailbox: Mailbox) -> None:
        self.mailbox, self.orders = mailbox, mailbox.read_orders()
        self.session = Session(ignore=self.orders.ignore, stops=not self.orders.diagnose, on_finding=self._announce)
        self._backwards, self._checked = 0, False

    def start(self) -> None:
        self.session.__enter__()
        atexit.register(self.session.__exit__)
        if self.orders.record:
            from .recorder import Recorder

            Recorder(self.mailbox).start(self.session)
        Session.observers.append(self)
        self.session.audits_every_step = self.orders.diagnose
        start_watching(self.session)

    def _announce(self, finding: Finding) -> None:
        if not self.orders.diagnose and self.mailbox.is_first(finding.cause):
            announce(finding)

    def on_finding(self, finding: Finding) -> None:
        self.mailbox.post("finding", finding.to_json())

    def on_transform(self) -> None:
        if not self._checked:
            self._checked = True
            self.mailbox.post("checked")

    def on_backward(self, roots: Any) -> None:
        self.on_transform()
        self._backwards += 1
        if self.orders.steps is not None and not Session.active.ledger.books:  # type: ignore[union-attr]
            self._end_at_limit(self._backwards)  # with no optimizer, each backward counts as a step

    def on_step(self, optimizer: Any) -> None:
        if self.orders.steps is not None:
            counts = [book.updates for book in Session.active.ledger.books.values()]  # type: ignore[union-attr]
            # The busiest optimizer may run one step further, so that the others finish their iteration.
            self._end_at_limit(max(min(counts), max(counts) - 1))

    def _end_at_limit(self, steps: int) -> None:
        if self.orders.steps is not None and steps >= self.orders.steps:
            self.mailbox.post("limit")
            raise StepLimitReached(0)


def arm() -> None:
    if mailbox := own_mailbox():
        Agent(mailbox).start()
