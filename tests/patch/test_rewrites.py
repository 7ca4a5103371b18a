"""Candidates and edits, on source text alone."""

import random
import re

import pytest
from support import python

from safetrain.findings.edits import Edited
from safetrain.findings.finding import Finding, Site
from safetrain.findings.render import render
from safetrain.findings.rewrites import candidates
from safetrain.findings.source import Source


def finding_in(marked, file="net.py", **fields):
    """«» marks the write and ⟦⟧ the saver."""
    source = Source(file, re.sub("[«»⟦⟧]", "", marked))

    def site(opening, closing):
        ends = tuple(len(re.sub("[«»⟦⟧]", "", marked[: marked.index(mark)])) for mark in (opening, closing))
        return source.moved(Site(file, 0), ends)

    saver = site("⟦", "⟧") if "⟦" in marked else None
    return source, Finding("ST101", site("«", "»"), "`add_` overwrites it", "advice", saved_by=saver, **fields)


def rewritten(marked):
    source, finding = finding_in(marked)
    return [Edited(source, candidate).text for candidate in candidates(finding, lambda file: source)]


@pytest.mark.parametrize(
    ("marked", "expected"),
    [
        ("act = «nn.ReLU( inplace = True )»  # fast", "act = nn.ReLU( inplace = False )  # fast"),
        ("act = «nn.LeakyReLU(0.2, True)»", "act = nn.LeakyReLU(0.2, False)"),
        ("act = «make(inplace=self.inplace)»", "act = make(inplace=False)"),
        ("y = «F.dropout2d(x, 0.1, True, True)»", "y = F.dropout2d(x, 0.1, True, False)"),
        ("«F.relu(x, inplace=True)»", "x = F.relu(x, inplace=False)"),
        ("«torch.relu_(x)»", "x = torch.relu(x)"),
        ("«x += a * b»  # é", "x = x + a * b  # é"),
        ("«x += a + b»", "x = x + (a + b)"),
        ("«x -= (a - b)»", "x = x - (a - b)"),
        ("«x *= a if c else b»", "x = x * (a if c else b)"),
        ("«self.h @= w»", "self.h = self.h @ w"),
        ("«maps[i - 1] += up(\r\n\tmaps[i],  # top\r\n)»", "maps[i - 1] = maps[i - 1] + up(\r\n\tmaps[i],  # top\r\n)"),
        ("«x += \\\n    y»", "x = x + \\\n    y"),
        ("größe = 1; «x.add_(y, alpha=größe)»", "größe = 1; x = x.add(y, alpha=größe)"),
        ("«x.mul_(a).add_(b)»", "x = x.mul_(a).add(b)"),
        ("«x.mul_(a)».add_(b)", "x = x.mul(a).add_(b)"),
        ("z = f(«x.clamp_(min=0)», 1)", "z = f(x.clamp(min=0), 1)"),
        ("z = (x\n     .«exp_()»)", "z = (x\n     .exp())"),
        ("«torch.add(a, b, out=c)»", "c = torch.add(a, b)"),
        ("d = «torch.mul(\n    a,\n    b,\n    out=c,\n)»", "d = torch.mul(\n    a,\n    b,\n)"),
        ("if c:\r\n\t«x[:, 0]» = 1\r\n", "if c:\r\n\tx = x.clone()\r\n\tx[:, 0] = 1\r\n"),
        ("if c: «x[m]» = 0\n", "if c: x = x.clone(); x[m] = 0\n"),
        ("«x[:, :2] += y»\n", "x = x.clone()\nx[:, :2] += y\n"),
        ("«x.data *= 2»\n", "x = x.clone()\nx.data *= 2\n"),
        ("«x.data.copy_(y)»\n", "x = x.clone()\nx.data.copy_(y)\n"),
        ("«xs[i].view(-1).fill_(0)»\n", "xs[i] = xs[i].clone()\nxs[i].view(-1).fill_(0)\n"),
        ("s = ⟦q @ self.bank.t()⟧\n«self.bank[:n]» = k", "s = q @ self.bank.t().clone()\nself.bank[:n] = k"),
        ("«y[i:].add_(⟦f(y[:i])⟧)»", "y[i:].add_(f(y[:i].clone()))"),
        (
            "def f():\n    z = ⟦g(table)⟧\n    «table[0]» = 1",
            "def f():\n    z = g(table.clone())\n    table[0] = 1",
        ),
    ],
)
def test_the_first_candidate(marked, expected):
    assert rewritten(marked)[0] == expected


def test_no_candidate_rebinds_data_or_repeats_a_call():
    assert rewritten("«x.data += y»\n") == ["x = x.clone()\nx.data += y\n"]
    assert not any(text.count("next(") > 1 for text in rewritten("«xs[next(order)] += y»\n"))


def test_unfolding_keeps_the_value_of_any_expression():
    generator, operators = random.Random(0), ["+", "-", "*", "//", "%", "&", "|", "^"]
    for _ in range(200):
        joints = generator.choices([*operators, "<", "or", "and", "if 0 else", "* -"], k=2)
        statement = f"x {generator.choice(operators[:3] + operators[5:])}= 7 {joints[0]} 5 {joints[1]} 3"
        before, after = {"x": 1234}, {"x": 1234}
        exec(statement, before)
        exec(rewritten(f"«{statement}»")[0], after)
        assert before["x"] == after["x"], statement


def test_nested_edits_compose_and_sites_map_back():
    source, finding = finding_in("if c:\n    «y[i:].add_(⟦f(y[:i])⟧)»\nz = g(y)\n")
    options = candidates(finding, lambda file: source)
    edited = Edited(source, [*options[0], *options[-1]])
    assert edited.text == "if c:\n    y = y.clone()\n    y[i:].add_(f(y[:i].clone()))\nz = g(y)\n"
    assert edited.in_original(Site("net.py", 3, (3, 15, 31))) == finding.saved_by
    assert edited.in_original(Site("net.py", 4, (4, 4, 8))) == Site("net.py", 3, (3, 4, 8))


@pytest.mark.parametrize(
    ("marked", "writes", "ending"),
    [
        ("if c:\n    «out += skip»\n", 1, "help: advice\n   |\n 2 -     out += skip\n 2 +     out = out + skip"),
        ("«maps[i] += top»\n", 1, " 1 + maps[i] = maps[i] + top"),
        ("«rows[i] += top»\n", 2, "help: advice"),
        ("«out[:, 0]» = 1\n", 1, "help: advice"),
    ],
)
def test_help_shows_only_a_simple_change(marked, writes, ending, tmp_path):
    source, finding = finding_in(marked, str(tmp_path / "net.py"), writes=writes)
    (tmp_path / "net.py").write_text(source.text)
    assert render(finding).endswith(ending)


@pytest.mark.parametrize("content", [None, "", "def broken(:\n", "x = 1\n"])
def test_help_survives_a_file_that_has_changed(content, tmp_path):
    _, finding = finding_in("a = 1\n«out += skip»\n", str(tmp_path / "net.py"))
    if content is not None:
        (tmp_path / "net.py").write_text(content)
    assert render(finding).endswith("help: advice")


def test_fix_itself_imports_neither_torch_nor_libcst_until_needed():
    python("-c", "import sys, safetrain.patch.fix; assert not {'torch', 'libcst'} & set(sys.modules)")
