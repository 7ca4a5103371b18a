"""Small changes to source text. libcst sees only the piece that changes, so all else stays as it is, byte for byte."""

from collections.abc import Callable, Iterable
from difflib import SequenceMatcher
from enum import IntEnum, auto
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


def _follow(old: str, origins: list[int], new: str) -> list[int]:
    """Where each character of `new` came from. One that was added counts as the last one before it that was not."""
    followed: list[int] = []
    for source, target, size in SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks():
        followed += (followed[-1:] or origins[:1]) * (target - len(followed))
        followed += origins[source : source + size]
    return followed


def _apply(text: str, start: int, end: int, edits: list[Edit]) -> tuple[str, list[int]]:
    """That part of the text, edited from the inside out, and the offset that each of its characters had."""
    result, origins = "", list[int]()
    while edits:
        outer, *rest = edits
        inner = [edit for edit in rest if edit.end <= outer.end]
        code, code_origins = _apply(text, outer.start, outer.end, inner)
        rewritten = _rewrite(code, outer)
        result += text[start : outer.start] + rewritten
        origins += [*range(start, outer.start), *_follow(code, code_origins, rewritten)]
        start, edits = outer.end, rest[len(inner) :]
    return result + text[start:end], [*origins, *range(start, end)]


class Edited(Source):
    """A source with edits made. Raises SyntaxError if they do not give valid Python."""

    def __init__(self, original: Source, edits: Iterable[Edit]) -> None:
        own = {edit for edit in edits if edit.file == original.file}
        nested = sorted(own, key=lambda edit: (edit.start, -edit.end, -edit.change, edit.text))
        text, self._origins = _apply(original.text, 0, len(original.text), nested)
        self.original = original
        super().__init__(original.file, text)

    def in_original(self, site: Site) -> Site:
        start, end = self.extent(site)
        covered = self._origins[start:end] or self._origins[start - 1 :][:1]
        return self.original.moved(site, (covered[0], covered[-1] + 1))
