"""A source file, and the syntax under a finding's site."""

import ast
import re
import warnings
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from .finding import Site

Extent = tuple[int, int]
"""Offsets of the first character and of the one after the last."""


def is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def parse(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Python has shown the file's warnings once already
        return ast.parse(text)


class Source:
    """Python's own parser says where things are, since its positions are the ones that sites carry."""

    def __init__(self, file: str, text: str) -> None:
        self.file, self.text = file, text
        self._line_starts = [0, *(match.end() for match in re.finditer(r"\r\n|\r|\n", text))]
        self.tree = parse(text)
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    def line(self, number: int) -> str:
        """With its line ending."""
        starts = [*self._line_starts[number - 1 : number + 1], len(self.text), len(self.text)]
        return self.text[starts[0] : starts[1]]

    def _offset(self, line: int, byte: int) -> int:
        start = self._line_starts[min(line, len(self._line_starts)) - 1]
        return start + len(self.line(line).encode()[:byte].decode(errors="ignore"))

    def position(self, offset: int) -> tuple[int, int]:
        """The line, and the column in UTF-8 bytes."""
        line = bisect_right(self._line_starts, offset)
        return line, len(self.text[self._line_starts[line - 1] : offset].encode())

    def extent(self, place: Site | ast.AST) -> Extent:
        if isinstance(place, Site):
            text = self.line(place.line).encode()
            last, first, end = place.span or (place.line, len(text) - len(text.lstrip()), len(text.rstrip()))
            return self._offset(place.line, first), self._offset(last, end)
        node: Any = place
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def moved(self, site: Site, extent: Extent) -> Site:
        (line, first), (last, end) = map(self.position, extent)
        return replace(site, line=line, span=(last, first, end))

    def code(self, node: ast.AST) -> str:
        return self.text[slice(*self.extent(node))]

    def node_at(self, site: Site) -> ast.AST | None:
        """The smallest statement or expression that covers the site."""
        start, end = self.extent(site)
        smallest = None
        for node in ast.walk(self.tree):  # outer nodes come first
            if isinstance(node, ast.stmt | ast.expr) and node.lineno <= site.line <= (node.end_lineno or 0):
                first, last = self.extent(node)
                if first <= start and end <= last:
                    smallest = node
        return smallest

    def lineage(self, node: ast.AST) -> Iterator[ast.AST]:
        """The node, and then all that enclose it."""
        yield node
        while node in self.parents:
            yield (node := self.parents[node])

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(outer for outer in self.lineage(node) if isinstance(outer, ast.stmt))

    def scope(self, node: ast.AST) -> ast.AST:
        return next(outer for outer in self.lineage(node) if isinstance(outer, ast.FunctionDef | ast.Module))
