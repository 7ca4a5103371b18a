"""Finding edits that remove overwrites and change nothing else.

Every trial runs under the repairing guard, so a patch for some of the faults can be judged while others remain.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..findings.edits import Edit, Edited
from ..findings.finding import Finding, Site
from ..findings.rewrites import Candidate, candidates
from .behaviour import Run
from .files import Files

SPARE_TRIALS = 8
TRIALS_PER_FINDING = 2

Execute = Callable[[Mapping[str, bytes], str], Run]
"""Runs the program with the given contents in place of these files. The second argument says what for."""


class NotRepeatable(Exception):
    """Two runs of the unchanged program differ, so no patch can be told from chance."""


@dataclass
class Trial:
    findings: list[Finding]
    """With the positions that they have in the unpatched files."""
    objection: str | None = None


def is_overwrite(finding: Finding) -> bool:
    return finding.code.startswith("ST1")


def _line(finding: Finding) -> tuple[str, int]:
    return finding.culprit.file, finding.culprit.line


def _pair(finding: Finding) -> tuple[Any, ...]:
    """One line can hold several faults, which show one after the other; each is one write and one saver."""
    sites = (finding.culprit, finding.saved_by or finding.culprit)
    return is_overwrite(finding) or finding.code, *(
        (site.file, site.line, site.span and site.span[2]) for site in sites
    )


def _in_original(site: Site, edited: Mapping[str, Edited]) -> Site:
    source = edited.get(os.path.realpath(site.file))
    moved = site if source is None else source.in_original(site)
    return replace(moved, called_from=site.called_from and _in_original(site.called_from, edited))


def _edits(chosen: Iterable[tuple[Finding, Candidate]]) -> frozenset[Edit]:
    return frozenset(edit for _, candidate in chosen for edit in candidate)


class Search:
    def __init__(self, files: Files, execute: Execute, reference: Run) -> None:
        self.files, self._execute, self._reference = files, execute, reference
        self.objections: dict[tuple[str, int], list[str]] = {}
        """For each faulty line, why the edits that were tried for it were turned down."""
        self._original = reference.outcome.report.findings
        self._trials = {frozenset[Edit](): Trial(self._original)}
        self._limit = SPARE_TRIALS + TRIALS_PER_FINDING * len(self._original)
        self._untried: dict[tuple[Any, ...], list[Candidate]] = {}
        self._repeated = False

    def _difference(self, run: Run) -> str | None:
        reference = self._reference
        difference = reference.computed_otherwise(run)
        if not (self._repeated or run.outcome.failed) and (difference or reference.printed_otherwise(run)):
            self._repeated = True
            again = self._execute({}, "unchanged again, to see whether it repeats itself")
            if chance := reference.computed_otherwise(again):
                raise NotRepeatable(chance)
            reference.unstable.update(reference.printed_otherwise(again))
        if difference is None and (printed := reference.printed_otherwise(run)):
            return f"a difference in the printed line `{printed[0][0]}`"
        return difference

    def _try(self, edits: frozenset[Edit]) -> Trial:
        if edits in self._trials:
            return self._trials[edits]
        try:
            edited = self.files.edited(edits)
        except SyntaxError:
            return Trial([], "the result is not valid Python")
        lines = sorted({(edit.file, edited[edit.file].original.position(edit.start)[0]) for edit in edits})
        purpose = "with edits at " + ", ".join(f"{os.path.basename(file)}:{line}" for file, line in lines)  # noqa: PTH119
        run = self._execute({file: self.files.encode(source) for file, source in edited.items()}, purpose)
        findings = [
            replace(
                finding,
                culprit=_in_original(finding.culprit, edited),
                saved_by=finding.saved_by and _in_original(finding.saved_by, edited),
            )
            for finding in run.outcome.report.findings
        ]
        known = {finding.cause for finding in self._original}
        new = [finding for finding in findings if not is_overwrite(finding) and finding.cause not in known]
        objection = self._difference(run) or (f"a new finding, {new[0].code}" if new else None)
        return self._trials.setdefault(edits, Trial(findings, objection))

    def _candidates(self, finding: Finding, made: frozenset[Edit]) -> list[Candidate]:
        if _pair(finding) not in self._untried:
            self._untried[_pair(finding)] = candidates(finding, self.files.read)
        untried = self._untried[_pair(finding)]
        untried[:] = [candidate for candidate in untried if not made.issuperset(candidate)]
        return untried

    def _collect(self) -> list[tuple[Finding, Candidate]]:
        """All faults get their next candidate in one trial. If that changes the program, half of them do."""
        chosen: list[tuple[Finding, Candidate]] = []
        faults, width = list(filter(is_overwrite, self._original)), len(self._original)
        while len(self._trials) <= self._limit:
            made = _edits(chosen)
            batch = [(fault, options[0]) for fault in faults if (options := self._candidates(fault, made))][:width]
            if not batch:
                break
            trial = self._try(made | _edits(batch))
            if trial.objection and len(batch) > 1:
                width = len(batch) // 2
                continue
            remaining = set(map(_pair, trial.findings))
            for fault, candidate in batch:
                self._untried[_pair(fault)].remove(candidate)
                if trial.objection or _pair(fault) in remaining:
                    self.objections.setdefault(_line(fault), []).append(trial.objection or "the fault remains")
                else:
                    chosen.append((fault, candidate))
                    width = max(width, 2 * len(batch))
            if _edits(chosen) != made:
                faults = list(filter(is_overwrite, trial.findings))
        unsolved = set(map(_line, faults))
        return [(fault, candidate) for fault, candidate in chosen if _line(fault) not in unsolved]

    def _remaining(self, chosen: list[tuple[Finding, Candidate]]) -> set[tuple[str, int]] | None:
        """The lines that are still at fault with exactly these edits. None if the edits are not acceptable."""
        trial = self._try(_edits(chosen))
        lines = set(map(_line, trial.findings))
        return None if trial.objection or not lines <= set(map(_line, self._original)) else lines

    def run(self) -> tuple[frozenset[Edit], list[Finding]]:
        """The edits, which one run has verified together, and the findings that they leave."""
        chosen = self._collect()
        remaining = self._remaining(chosen)
        if remaining is None:
            return frozenset(), self._original
        for item in list(chosen):  # a later edit for the same line may have made an earlier one needless
            later = chosen[chosen.index(item) + 1 :]
            if any(_line(fault) == _line(item[0]) for fault, _ in later) and len(self._trials) <= self._limit:
                fewer = [other for other in chosen if other is not item]
                chosen = fewer if self._remaining(fewer) == remaining else chosen
        return _edits(chosen), [finding for finding in self._original if _line(finding) in remaining]
