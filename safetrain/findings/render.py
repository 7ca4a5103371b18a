"""A finding as plain text. No markup is ever interpreted, so the user's source prints as it is."""

import linecache
import re
from pathlib import Path

from .finding import Finding, Site
from .rewrites import suggestion

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def _where(site: Site) -> str:
    path = Path(site.file)
    return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{site.line}"


def _excerpt(site: Site, label: str, mark: str, gutter: int) -> list[str]:
    source = linecache.getline(site.file, site.line).rstrip()
    start, end = len(source) - len(source.lstrip()), len(source)
    if site.span is not None:
        last_line, first_byte, end_byte = site.span
        start, stop = (len(source.encode()[:byte].decode(errors="ignore")) for byte in (first_byte, end_byte))
        end = stop if last_line == site.line else end
    underline = " " * len(source[:start].expandtabs(4)) + mark * max(1, end - start)
    return [f"{site.line:>{gutter}} | {source.expandtabs(4)}", f"{'':>{gutter}} | {underline} {label}"]


def render(finding: Finding, *, training: bool = False, suggest: bool = True) -> str:
    """Only while `training` is a finding that can be repaired anything less than an error."""
    marks = [(finding.culprit, finding.label, "^"), *((site, label, "-") for site, label in finding.related)]
    if caller := finding.culprit.called_from:
        marks.append((caller, "reached from here", "-"))
    marks.sort(key=lambda mark: (mark[0].file != finding.culprit.file, mark[0].file, mark[0].line, mark[2] == "^"))
    gutter = max(2, *(len(str(site.line)) for site, _, _ in marks))
    blank = " " * gutter

    kind = "repaired" if finding.repaired and training else "error"
    lines = [f"{kind}[{finding.code}]: {finding.message}", f"{blank}--> {_where(finding.culprit)}", f"{blank} |"]
    previous = None
    for site, label, mark in marks:
        if site.file != (previous or finding.culprit).file:
            lines.append(f"{blank}::: {_where(site)}")
        same_line = previous is not None and (site.file, site.line) == (previous.file, previous.line)
        lines += _excerpt(site, label, mark, gutter)[same_line:]
        previous = site
    notes = list(finding.notes)
    if finding.ranks:
        notes.append(f"on rank{'s' * (len(finding.ranks) > 1)} {', '.join(map(str, finding.ranks))}")
    lines += [f"{blank} |", *(f"{blank} = note: {note}" for note in notes), f"help: {finding.help}"]
    if changes := suggestion(finding) if suggest else []:
        lines.append(f"{blank} |")
    for number, old, new in changes:
        lines += [f"{number:>{gutter}} {sign} {text.rstrip().expandtabs(4)}" for sign, text in (("-", old), ("+", new))]
    return _CONTROL.sub("?", "\n".join(lines))
