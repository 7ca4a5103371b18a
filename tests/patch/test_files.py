"""Diffs and writes keep everything but the edit."""

import os
import shutil
import subprocess

import pytest

from safetrain import InputError
from safetrain.findings.edits import Change, Edit
from safetrain.patch.files import Files

TEXT = "# größe\nif c:\n\tx += y  # é\n\x0c\nz = 1\n"
FORMS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "mixed endings": lambda text: text.replace("\n", "\r\n", 1).encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "latin-1": lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    "no last newline": lambda text: text.rstrip().encode(),
}


def saved(path, content):
    path.write_bytes(content)
    os.utime(path, (0, 0))
    return path


def unfolded(files, path):
    source = files.read(str(path))
    start = source.text.index("x += y")
    return files.edited([Edit(source.file, start, start + 6, Change.UNFOLD)])


@pytest.mark.parametrize("form", FORMS)
def test_writing_and_git_apply_change_only_the_edit(form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before, after = FORMS[form](TEXT), FORMS[form](TEXT.replace("x += y", "x = x + y"))
    path, files = saved(tmp_path / "mein netz.py", before), Files()
    edited = unfolded(files, path)
    files.write(edited)
    assert path.read_bytes() == after
    if shutil.which("git"):
        path.write_bytes(before)
        subprocess.run(["git", "apply"], input=files.diff(*edited.values()), check=True)
        assert path.read_bytes() == after


def test_a_link_stays_a_link_and_the_mode_is_kept(tmp_path):
    target, link, files = saved(tmp_path / "real.py", TEXT.encode()), tmp_path / "link.py", Files()
    target.chmod(0o750)
    link.symlink_to(target)
    files.write(unfolded(files, link))
    assert link.is_symlink() and "x = x + y" in target.read_text()
    assert target.stat().st_mode & 0o777 == 0o750
    assert sorted(tmp_path.iterdir()) == [link, target]


def test_if_one_file_has_changed_none_is_written(tmp_path):
    first, second = (saved(tmp_path / name, TEXT.encode()) for name in ("a.py", "b.py"))
    files = Files()
    edited = unfolded(files, first) | unfolded(files, second)
    second.write_text("mine = 1\n")
    with pytest.raises(InputError, match=r"b\.py changed"):
        files.write(edited)
    assert (first.read_text(), second.read_text()) == (TEXT, "mine = 1\n")
    assert sorted(tmp_path.iterdir()) == [first, second]
