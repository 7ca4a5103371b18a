"""The findings of one run, first cause first."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from .finding import Finding
from .render import render


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What is worth knowing but can be legitimate."""
    peak_memory: int | None = None
    """In bytes: the device's allocations, or on CPU the whole process."""

    def add(self, finding: Finding) -> bool:
        """Whether this is news. A cause that is already listed only gains ranks, or loses its `repaired`."""
        for index, known in enumerate(self.findings):
            same_tensor = known.code == finding.code and str(known.saved_by) == str(finding.saved_by)
            named_at_last = same_tensor and finding.culprit_known and not known.culprit_known
            if known.cause == finding.cause or named_at_last or (same_tensor and not finding.culprit_known):
                known.ranks = finding.ranks = sorted({*known.ranks, *finding.ranks})
                if named_at_last or (known.repaired and not finding.repaired):
                    self.findings[index] = finding
                    return True
                return False
        self.findings.append(finding)
        return True

    def extend(self, findings: Iterable[Finding]) -> list[Finding]:
        return [finding for finding in findings if self.add(finding)]

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def write(self, path: str | Path) -> None:
        findings = [finding.to_json() for finding in self.findings]
        content = {"findings": findings, "notes": self.notes, "peak_memory": self.peak_memory}
        Path(path).write_text(json.dumps(content, indent=2) + "\n")

    def summary(self, *, training: bool = True) -> str:
        if not self.findings:
            return "no findings"
        count, repaired = len(self.findings), sum(finding.repaired for finding in self.findings)
        state = f", {repaired} {'repaired' if training else 'repairable'}" if repaired else ""
        return f"{count} finding{'s' * (count > 1)}{state} (more: `safetrain explain {self.findings[0].code}`)"

    def __str__(self) -> str:
        notes = [f"note: {note}" for note in self.notes]
        if self.peak_memory is not None:
            notes.append(f"note: peak memory {self.peak_memory / 2**20:,.0f} MiB")
        return "\n\n".join(filter(None, [*map(render, self.findings), "\n".join(notes)]))
