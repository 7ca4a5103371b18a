"""When to audit: at the start, and then as often as the budget allows. The clock is the process's own CPU time."""

import time

FIRST_STEPS = 2
OPENING_SECONDS = 0.25
"""Quick steps are all audited until this much time has gone into them."""
SPACING = 200
"""Time between audits, in audited steps. An audit that doubles its step then costs 0.25%."""


class AuditSchedule:
    def __init__(self) -> None:
        self.due = True
        self.has_gaps = False
        self._audits = 0
        self._spent = self._next = 0.0
        self._started = time.process_time()
        self._durations: list[float] = []

    def start_step(self) -> None:
        self._started = time.process_time()

    def end_step(self) -> None:
        now = time.process_time()
        self.has_gaps |= not self.due
        if self.due:
            # The shorter of two, so that one step that compiled or validated does not put audits off for days.
            self._durations = [*self._durations[-1:], now - self._started]
            self._audits += 1
            self._spent += min(self._durations) * (self._audits > 1)
            opening = self._audits < FIRST_STEPS or self._spent < OPENING_SECONDS
            self._next = now if opening else now + SPACING * min(self._durations)
        self.due, self._started = now >= self._next, now
