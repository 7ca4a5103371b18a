"""Small changes to source text. libcst sees only the piece that changes, so all else stays as it is, byte for byte."""

from collections.abc import Callable, Iterable, Iterator
from difflib import SequenceMatcher
from enum import IntEnum, auto
from itertools import takewhile
from typing import Any, NamedTuple

from .finding import Site
from .source import Source

_BINDING = [
    {"BitOr"},
    {"BitXor"},
    {"BitAnd"},
    {"LeftShift", "RightShift"},
    {"Add", "Subtract"},
    {"Multiply", "Divide", "FloorDivide", "Modulo", "MatrixMultiply"},
    {"Power"},
]


class Change(IntEnum):
    """In the order in which they apply to the same piece of text."""

    SET_FALSE = auto()
    DROP_UNDERSCORE = auto()
    DROP_OUT = auto()
    CLONE = auto()
    UNFOLD = auto()
    """`x += y` becomes `x = x + y`."""
    ASSIGN = auto()
    """An expression statement's value goes to `text`."""
    PREPEND = auto()
    """`text`, which ends in its own separator, goes before a statement."""


class Edit(NamedTuple):
    file: str
    start: int
    end: int
    change: Change
    text: str = ""


def _binding(operator: str) -> int:
    return next(level for level, names in enumerate(_BINDING) if operator in names)


def _enclosed(cst: Any, node: Any) -> Any:
    return node if node.lpar else node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def _unfold(cst: Any, statement: Any, _: str) -> Any:
    operator, value = statement.operator, statement.value
    name = type(operator).__name__.removesuffix("Assign")
    if isinstance(value, cst.BinaryOperation):  # `x + (a + b)` too, as the order decides the rounding
        loose = _binding(type(value.operator).__name__) <= _binding(name)
    else:
        loose = isinstance(
            value, cst.IfExp | cst.BooleanOperation | cst.Comparison | cst.Lambda | cst.Tuple | cst.Yield
        )
        loose |= isinstance(getattr(value, "operator", None), cst.Not)
    spaces = {"whitespace_before": operator.whitespace_before, "whitespace_after": operator.whitespace_after}
    result = cst.BinaryOperation(
        statement.target, getattr(cst, name)(**spaces), _enclosed(cst, value) if loose else value
    )
    return cst.Assign([cst.AssignTarget(statement.target)], result)


def _drop_underscore(cst: Any, call: Any, _: str) -> Any:
    name = getattr(call.func, "attr", call.func)
    return call.with_deep_changes(name, value=name.value.removesuffix("_"))


def _drop_out(cst: Any, call: Any, _: str) -> Any:
    kept = [argument for argument in call.args if getattr(argument.keyword, "value", None) != "out"]
    last = call.args[-1]
    closing = kept[-1].with_changes(comma=last.comma, whitespace_after_arg=last.whitespace_after_arg)
    return call.with_changes(args=[*kept[:-1], closing])


def _clone(cst: Any, value: Any, method: str) -> Any:
    primary = isinstance(value, cst.Name | cst.Attribute | cst.Subscript | cst.Call)
    return cst.Call(cst.Attribute(value if primary else _enclosed(cst, value), cst.Name(method)))


_OF_EXPRESSIONS: dict[Change, Callable[[Any, Any, str], Any]] = {
    Change.SET_FALSE: lambda cst, value, _: cst.Name("False"),
    Change.DROP_UNDERSCORE: _drop_underscore,
    Change.DROP_OUT: _drop_out,
    Change.CLONE: _clone,
}
_OF_STATEMENTS: dict[Change, Callable[[Any, Any, str], Any]] = {
    Change.UNFOLD: _unfold,
    Change.ASSIGN: lambda cst, bare, to: cst.Assign([cst.AssignTarget(cst.parse_expression(to))], bare.value),
}


def _rewrite(code: str, edit: Edit) -> str:
    if edit.change is Change.PREPEND:
        return edit.text + code
    import libcst as cst  # half a second, which a run with no finding should not pay

    is_statement = edit.change in _OF_STATEMENTS
    try:
        # An expression may rely on brackets around it to span several lines.
        module: Any = cst.parse_module(code if is_statement else f"[{code}]")
    except cst.ParserSyntaxError as error:
        raise SyntaxError(error.message) from error
    node = module.body[0].body[0]
    node = node if is_statement else node.value.elements[0].value
    return module.code_for_node((_OF_STATEMENTS | _OF_EXPRESSIONS)[edit.change](cst, node, edit.text))


def _replacements(text: str, edits: list[Edit]) -> Iterator[tuple[int, int, str]]:
    """The new text for each outermost edit, which takes in the edits inside it."""
    while edits:
        outer, *rest = edits
        inner = list(takewhile(lambda edit, end=outer.end: edit.end <= end, rest))  # type: ignore[misc]
        code = _splice(text, outer.start, outer.end, _replacements(text, inner))
        yield outer.start, outer.end, _rewrite(code, outer)
        edits = rest[len(inner) :]


def _splice(text: str, start: int, end: int, replacements: Iterable[tuple[int, int, str]]) -> str:
    parts = []
    for first, last, new in replacements:
        parts += [text[start:first], new]
        start = last
    return "".join([*parts, text[start:end]])


class Edited(Source):
    """A source with edits made. Raises SyntaxError if they do not give valid Python."""

    def __init__(self, original: Source, edits: Iterable[Edit]) -> None:
        own = {edit for edit in edits if edit.file == original.file}
        nested = sorted(own, key=lambda edit: (edit.start, -edit.end, -edit.change, edit.text))
        self.original, self.replacements = original, list(_replacements(original.text, nested))
        super().__init__(original.file, _splice(original.text, 0, len(original.text), self.replacements))

    def _origin(self, offset: int) -> int:
        """Where this character was. One that is new counts as the last one before it that is not."""
        for start, end, new in self.replacements:
            if offset < start:
                break
            if offset < start + len(new):
                place = offset - start
                blocks = SequenceMatcher(None, self.original.text[start:end], new, False).get_matching_blocks()
                before = [block for block in blocks if block.size and block.b <= place]
                return start + (before[-1].a + min(place - before[-1].b, before[-1].size - 1) if before else 0)
            offset -= len(new) - (end - start)
        return offset

    def in_original(self, site: Site) -> Site:
        start, end = self.extent(site)
        return self.original.moved(site, (self._origin(start), self._origin(max(start, end - 1)) + 1))
