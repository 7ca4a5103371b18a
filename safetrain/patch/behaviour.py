"""Whether two runs of a program did the same, up to rounding."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ..program.launch import TIMED_OUT, Outcome

_FLOAT32_UNIT = 2.0**-23
_ROUNDING = 128 * _FLOAT32_UNIT
"""Relative to a tensor's norm. A clone can change the memory layout, and with it the order of a kernel's sums."""
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_PROGRESS_BAR = re.compile(r"\r.|\d(it/s|s/it)\b|\?it/s")
_INCIDENTAL = re.compile(
    r"\d+:\d\d(:\d\d)?([.,]\d+)?|\.py\"?(:|, line )\d+|0x[0-9a-f]{6,}"  # clocks, line numbers and addresses
    r"|\d[\d.,]* ?([mµun]?s|secs?|seconds|mins?|minutes|\w*/s(ec)?|[KMG]i?B)\b"
    r"|(?i:time|elapsed|took|\beta)\W{1,4}\d[\d.e-]*"
)

Lines = dict[str, list[list[str]]]
"""For each form of line, with its numbers taken out, the numbers of every line of that form."""


def _lines(output: str) -> Lines:
    lines: Lines = defaultdict(list)
    for line in output.split("\n"):
        if line.strip() and not _PROGRESS_BAR.search(line):
            line = _INCIDENTAL.sub("~", line)
            lines[" ".join(_NUMBER.sub(" # ", line).split())].append(_NUMBER.findall(line))
    return lines


def _same_number(first: str, second: str) -> bool:
    """Rounding can turn the last digit that is printed, but only of a number that has enough of them to show it."""
    mantissa, _, exponent = first.lower().partition("e")
    decimals = len(mantissa.partition(".")[2])
    if first == second or not decimals:
        return float(first) == float(second)
    last_digit = float(f"1.01e{int(exponent or 0) - decimals}") if decimals >= 4 else 0
    return abs(float(first) - float(second)) <= max(last_digit, _ROUNDING * abs(float(first)))


def _same_tensors(first: list[Any], second: list[Any]) -> bool:
    if [item and item[0] for item in first] != [item and item[0] for item in second]:
        return False
    pairs = [(one, other) for one, other in zip(first, second) if one is not None]
    # A gradient that is zero on paper, such as that of a bias before a norm layer, is all rounding from the others.
    largest = max((norm for (_, unit, norm, _), _ in pairs if unit >= _FLOAT32_UNIT), default=0)
    return all(
        abs(a - b) <= max(min(128 * unit, _ROUNDING), unit) * norm + min(unit, _FLOAT32_UNIT) * largest
        for (_, unit, norm, projection), other in pairs
        for a, b in zip((norm, projection), other[2:])
    )


@dataclass
class Run:
    outcome: Outcome
    stdout: str
    stderr: str
    unstable: set[tuple[str, int | None]] = field(default_factory=set)
    """Forms of printed lines, or single numbers in them, that differ even between two runs of the same source."""

    def _values(self) -> dict[tuple[str, str], list[Any]]:
        values: dict[tuple[str, str], list[Any]] = defaultdict(list)
        for process, what, tensors in self.outcome.values:
            values[process, what] += tensors
        return values

    def computed_otherwise(self, other: "Run") -> str | None:
        """The first thing that `other` computes differently."""
        if other.outcome.status == TIMED_OUT:
            return "the program does not end"
        if other.outcome.failed:
            last_words = other.stderr.strip().rpartition("\n")[2]
            return f"the program exits with status {other.outcome.status}: {last_words}"
        own, others = self._values(), other._values()
        for key in {**own, **others}:
            if not _same_tensors(own.get(key, []), others.get(key, [])):
                return f"a difference in {key[1]}"
        return None

    def printed_otherwise(self, other: "Run") -> list[tuple[str, int | None]]:
        """Ranks print in any order, so each number is compared with those in the same place, sorted."""
        differences: list[tuple[str, int | None]] = []
        for stream in ("stdout", "stderr"):
            own, others = _lines(getattr(self, stream)), _lines(getattr(other, stream))
            for form in {**own, **others}:
                if len(own[form]) != len(others[form]):
                    # Warnings and findings quote the source, which the patch changes.
                    differences += [(form, None)] if stream == "stdout" else []
                    continue
                for place, columns in enumerate(zip(zip(*own[form]), zip(*others[form]))):
                    if not all(map(_same_number, *(sorted(column, key=float) for column in columns))):
                        differences.append((form, place))
        erratic = {_outline(form) for form, place in self.unstable if place is None}
        return [item for item in differences if item not in self.unstable and _outline(item[0]) not in erratic]


def _outline(form: str) -> str:
    """A line with a random name in it has a new form in each run, but starts the same way."""
    return re.sub(r"\S*[/\\].*", "", " ".join(form.split()[:2]))
