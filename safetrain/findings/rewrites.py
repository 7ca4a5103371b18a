"""The source changes that may remove an overwrite, most minimal first. Syntax alone cannot tell which one is right."""

import ast
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .edits import Change, Edit, Edited
from .finding import Finding, Site
from .source import Source, is_installed

Candidate = tuple[Edit, ...]

_FLAG_POSITIONS = {
    **dict.fromkeys(("relu", "relu6", "selu", "silu", "mish", "hardswish", "hardsigmoid"), 0),
    **dict.fromkeys(("leakyrelu", "elu", "celu", "dropout", "alphadropout", "featurealphadropout"), 1),
    **dict.fromkeys(("hardtanh", "threshold", "rrelu"), 2),
}
"""Where `inplace` stands among a layer's arguments."""
_NO_TWIN = re.compile(
    r"(_.*|copy|fill|fill_diagonal|zero|set|resize(_as)?|apply|map|detach|requires_grad|random|bernoulli|exponential"
    r"|cauchy|geometric|.*normal|.*uniform|constant|zeros|ones|orthogonal)_"
)
_NAMESPACES = {"torch", "F", "nn", "functional", "init", "np", "numpy", "dist", "distributed", "math"}
_ALIASING_ATTRIBUTES = {"data", "T", "mT", "real", "imag"}
_ALIASING_METHODS = re.compile(
    r"\w+_|view(_as)?|reshape(_as)?|flatten|(un)?squeeze|t|transpose|permute|expand(_as)?|narrow|select|diagonal"
    r"|detach|contiguous|to|float|cpu|numpy|from_numpy|chunk|split|unbind"
)
_SAVES_ITS_RESULT = re.compile(r"[`(](relu|sigmoid|tanh|exp|(log)?softmax|r?sqrt|reciprocal)[`)]", re.IGNORECASE)
_SIMPLE_STATEMENT = ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr | ast.Return


def _name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def _receiver(call: ast.Call) -> ast.expr | None:
    """The object of a method call. None for a function."""
    owner = getattr(call.func, "value", None) if isinstance(call.func, ast.Attribute) else None
    return None if getattr(owner, "id", getattr(owner, "attr", None)) in _NAMESPACES else owner


def _subject(call: ast.Call) -> ast.expr | None:
    return _receiver(call) or next(iter(call.args), None)


def _is_inplace_call(node: Any) -> bool:
    return isinstance(node, ast.Call) and _name(node).endswith("_") and not _name(node).endswith("__")


def _flag(call: ast.Call) -> ast.expr | None:
    """The call's `inplace` argument, unless that is False."""
    flag, name = _keyword(call, "inplace"), _name(call)
    position = _FLAG_POSITIONS.get(re.sub(r"_|\dd$", "", name.lower()))
    if flag is None and position is not None:
        if name.islower():  # the function also takes the input, and some take `training`
            position += 1 + ("dropout" in name or name == "rrelu")
        flag = next(iter(call.args[position:]), None)
    return None if isinstance(flag, ast.Constant) and not flag.value else flag


def _written(node: ast.AST) -> ast.expr | None:
    """The expression whose memory this node writes, if it has the form of a write."""
    if isinstance(node, ast.AugAssign):
        return node.target
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        return node.value
    if not isinstance(node, ast.Call):
        return None
    if _is_inplace_call(node) or (_flag(node) and _name(node).islower() and node.args):
        return _subject(node) if _is_inplace_call(node) else next(iter(node.args), None)
    return _keyword(node, "out")


def _aliases(node: ast.expr | None) -> list[ast.expr]:
    """`a[i].data.view(-1)`, `a[i].data`, `a[i]`, `a`: what may share the node's memory, down to a variable."""
    if node is None:
        return []
    if isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and node.attr in _ALIASING_ATTRIBUTES):
        return [node, *_aliases(node.value)]
    if isinstance(node, ast.Call) and _ALIASING_METHODS.fullmatch(_name(node)):
        return [node, *_aliases(_subject(node))]
    return [node]


def _root(node: ast.expr) -> str:
    return ast.unparse(_aliases(node)[-1])


def _operands(node: ast.AST) -> list[ast.expr]:
    """What an operation takes that may be a tensor."""
    if isinstance(node, ast.Call):
        receiver = _receiver(node)
        parts = [*node.args, *(item.value for item in node.keywords if item.arg not in (None, "out", "dim", "inplace"))]
        parts += [] if receiver is None or ast.unparse(receiver) == "self" or _name(node) == "apply" else [receiver]
    elif isinstance(node, ast.Subscript):
        parts = [node.slice]
    else:
        parts = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    parts = [item for part in parts for item in (part.elts if isinstance(part, ast.Tuple | ast.List) else [part])]
    tensors = (part for part in parts if isinstance(part, ast.Name | ast.Attribute | ast.Subscript | ast.Call))
    return [part for part in tensors if not isinstance(getattr(part, "ctx", None), ast.Store)]


class _Place:
    """The syntax at one site."""

    def __init__(self, source: Source, node: ast.AST) -> None:
        self.source, self.node, self.statement = source, node, source.statement(node)

    def edit(self, node: ast.AST, change: Change, text: str = "") -> Edit:
        return Edit(self.source.file, *self.source.extent(node), change, text)

    def clone(self, *nodes: ast.AST) -> Candidate:
        return tuple(self.edit(node, Change.CLONE, "clone") for node in nodes)

    def can_rebind(self, node: ast.AST | None) -> bool:
        """Whether `node = ...` may bind a new tensor, where a slice or `.data` would only write again."""
        if isinstance(node, ast.Name):
            scope = self.source.scope(node)
            return isinstance(scope, ast.Module) or any(
                node.id in (getattr(other, "arg", None), *getattr(other, "names", ()))
                or (isinstance(other, ast.Name) and other.id == node.id and isinstance(other.ctx, ast.Store))
                for other in ast.walk(scope)
                if other is not getattr(self.statement, "target", None)
            )
        if isinstance(node, ast.Subscript):
            plain = not any(isinstance(part, ast.Slice | ast.Tuple | ast.Compare) for part in ast.walk(node.slice))
            return plain and getattr(node.value, "attr", None) != "data" and not _has_effects(node)
        return isinstance(node, ast.Attribute) and node.attr not in _ALIASING_ATTRIBUTES and not _has_effects(node)

    def keep_result(self, call: ast.Call, target: ast.expr | None) -> Candidate | None:
        """What it takes for the program to see the result of a call that no longer writes. None if nothing does."""
        if not isinstance(self.statement, ast.Expr):
            return ()
        chain = [self.statement.value]  # `x.mul_(a).add_(b)` returns x throughout
        while chain[-1] is not call and _is_inplace_call(chain[-1]):
            chain.append(_subject(chain[-1]))  # type: ignore[arg-type]
        if chain[-1] is not call:
            return ()
        while _is_inplace_call(target):
            target = _subject(target)  # type: ignore[arg-type]
        if target is None or not self.can_rebind(target):
            return None
        return (self.edit(self.statement, Change.ASSIGN, self.source.code(target)),)

    def out_of_place(self, write: ast.AST) -> Candidate | None:
        if isinstance(write, ast.AugAssign):
            return (self.edit(write, Change.UNFOLD),) if self.can_rebind(write.target) else None
        if not isinstance(write, ast.Call):
            return None
        if flag := _flag(write):
            edit = self.edit(flag, Change.SET_FALSE)
        elif _is_inplace_call(write) and not _NO_TWIN.fullmatch(_name(write)):
            edit = self.edit(write, Change.DROP_UNDERSCORE)
        elif _keyword(write, "out") and write.args:
            edit = self.edit(write, Change.DROP_OUT)
        else:
            return None
        kept = self.keep_result(write, _written(write)) if _written(write) else ()
        return None if kept is None else (edit, *kept)

    def copies_first(self, write: ast.AST, method: str) -> Iterator[Candidate]:
        """`t = t.clone()` as a statement of its own before the write."""
        if not isinstance(self.statement, _SIMPLE_STATEMENT):
            return
        line = self.source.line(self.statement.lineno)
        indent = line.encode()[: self.statement.col_offset].decode()
        ending = re.search(r"\r\n|\r|\n", line + self.source.text)
        separator = "; " if indent.strip() or ending is None else ending[0] + indent
        for holder in filter(self.can_rebind, _aliases(_written(write))):
            code = self.source.code(holder)
            yield (self.edit(self.statement, Change.PREPEND, f"{code} = {code}.{method}(){separator}"),)

    def writes(self) -> list[ast.AST]:
        """A write that no operator made is known only by its line, so then each write on the line may be the one."""
        if _written(self.node) or (isinstance(self.node, ast.Call) and _flag(self.node)):
            return [self.node]
        if not isinstance(self.statement, _SIMPLE_STATEMENT) or isinstance(self.node, ast.Call):
            return []
        return [node for node in ast.walk(self.statement) if _written(node)]

    def definitions(self, name: str) -> list[ast.expr]:
        """The values that were assigned to `name` in this function up to here, latest first."""
        found = [
            node
            for node in ast.walk(self.source.scope(self.node))
            if isinstance(node, ast.Assign) and node.lineno <= self.statement.lineno
            if name in map(ast.unparse, node.targets)
        ]
        return [node.value for node in sorted(found, key=lambda node: -node.lineno)]

    def names_for(self, node: ast.expr) -> set[str]:
        """The node's variable, and those that it was made a view of."""
        names = [_root(node)]
        for name in names:
            names += {_root(value) for value in self.definitions(name)[:1]} - set(names)
        return set(names)


def _has_effects(node: ast.AST) -> bool:
    """Whether writing this expression out a second time might do something twice."""
    return any(isinstance(part, ast.Call) and _name(part) != "len" for part in ast.walk(node))


def _places(site: Site | None, read: Callable[[str], Source | None]) -> list[_Place]:
    """The site and the line that reached it, as far as their source can be read."""
    sites = [item for item in (site, site and site.called_from) if item is not None]
    return [_Place(source, node) for item in sites if (source := read(item.file)) and (node := source.node_at(item))]


def _builds_layer(place: _Place, site: Site) -> bool:
    return isinstance(place.node, ast.Call) and _name(place.node) == site.module_type


def _at_the_saver(saver: _Place, written: set[str], saves_result: bool) -> tuple[list[Candidate], list[Candidate]]:
    """Clones of what the saver takes or returns: those that the names speak for, and the rest."""
    operands = _operands(saver.node)
    related = [operand for operand in operands if saver.names_for(operand) & written]
    likely = []
    if len(related) > 1 and len(roots := {_root(operand) for operand in related}) == 1 and not roots & written:
        likely += [saver.clone(value) for value in saver.definitions(*roots)[:1]]  # one view, read several times
    likely += [saver.clone(*related)] if related else []
    others = [saver.clone(operand) for operand in operands] + ([saver.clone(*operands)] if operands else [])
    parent = saver.source.parents[saver.node]
    if isinstance(saver.node, ast.Call | ast.BinOp) and not isinstance(parent, ast.Expr):
        if saves_result:
            likely.insert(0, saver.clone(saver.node))
        else:
            others.append(saver.clone(saver.node))
    return likely, others


def candidates(finding: Finding, read: Callable[[str], Source | None]) -> list[Candidate]:
    culprits = _places(finding.culprit, read) if finding.culprit_known else []
    writes = [(place, write) for place in culprits[:1] for write in place.writes()]
    written = {name for place, write in writes if (target := _written(write)) for name in place.names_for(target)}
    direct = [candidate for place, write in writes if (candidate := place.out_of_place(write))]
    method = "copy" if finding.label.startswith("this line") else "clone"  # no operator of torch's: it is an array
    copies = [candidate for place, write in writes for candidate in place.copies_first(write, method)]

    handed_over: list[Candidate] = []  # the write is inside what this line calls
    for place in culprits[bool(writes) :]:
        call = place.node
        if isinstance(call, ast.Call) and call.args and not _builds_layer(place, finding.culprit):
            if direct and not written and (kept := place.keep_result(call, call.args[0])):
                direct = [(*direct[0], *kept)]  # an in-place layer that is called for its effect alone
            arguments = [item for item in _operands(call) if item in call.args and "data_ptr" not in ast.unparse(item)]
            handed_over += map(place.clone, arguments)
            written |= {name for item in arguments for name in place.names_for(item)}

    likely: list[Candidate] = []
    others: list[Candidate] = []
    savers = _places(finding.saved_by, read) if finding.code != "ST103" else []
    saves_result = any(_SAVES_ITS_RESULT.search(label) for _, label in finding.related)
    for saver in sorted(savers, key=lambda place: is_installed(place.source.file)):
        if finding.saved_by and not _builds_layer(saver, finding.saved_by):
            good, rest = _at_the_saver(saver, written, saves_result)
            likely, others = likely + good, others + rest

    if savers and culprits and savers[0].statement is culprits[0].statement:
        ordered = [*direct, *likely, *others, *copies]  # a copy made first would be read and written just the same
    elif any(re.fullmatch(r"\w+(\.\w+)+", name) for name in written) and not saves_result:
        ordered = [*likely, *direct, *copies, *others]  # an attribute is state, which others may hold too
    elif direct or any(isinstance(item, ast.Subscript) for saver in savers for item in _operands(saver.node)):
        # What defeats the direct form mostly defeats a copy too; and a slice is cheaper to copy than the whole.
        ordered = [*direct, *likely, *copies, *others]
    else:
        ordered = [*copies, *likely, *handed_over, *others]
    return list(dict.fromkeys([*ordered, *handed_over]))


def _suggest(finding: Finding) -> list[tuple[int, str, str]]:
    source = Source(finding.culprit.file, "".join(linecache.getlines(finding.culprit.file)))
    first = next(iter(candidates(finding, {source.file: source}.get)), None)
    if first is None or first[0].change in (Change.CLONE, Change.PREPEND):
        return []
    place = _places(finding.culprit, {source.file: source}.get)[0]
    # A list's element is written once. A tensor's is written and then stored, and stays a write when it is unfolded.
    if finding.writes != 1 and any(isinstance(_written(write), ast.Subscript) for write in place.writes()):
        return []
    pairs = enumerate(zip(source.text.split("\n"), Edited(source, first).text.split("\n")), 1)
    return [(number, old, new) for number, (old, new) in pairs if old != new]


def suggestion(finding: Finding) -> list[tuple[int, str, str]]:
    """Each line that changes, as (number, old, new), if the first candidate only takes the write out of place."""
    if not finding.code.startswith("ST1"):
        return []
    tracer = sys.gettrace()
    sys.settrace(None)  # the hunt for an unseen write would compare tensors after every line of libcst
    try:
        return _suggest(finding)
    except SyntaxError:  # the file has changed since it ran
        return []
    finally:
        sys.settrace(tracer)
