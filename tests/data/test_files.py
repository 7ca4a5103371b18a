import os
import random

import pytest

from safetrain import InputError
from safetrain.data import StringTable, list_folders, list_images, read_lines


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_listing_keeps_images_and_drops_what_systems_leave_behind(tmp_path):
    images = ["a b/ünï 猫.JPEG", "a b/deeper/x.PnG", "it's [1].jpg"]
    litter = [".DS_Store", "a b/._x.jpg", ".ipynb_checkpoints/x.jpg", "__MACOSX/x.jpg", "@eaDir/x.jpg", "Thumbs.db"]
    touch(tmp_path, *images, *litter)
    assert sorted(list_images(tmp_path)) == sorted(images)
    assert list(list_images(tmp_path, nested=False)) == ["it's [1].jpg"]
    assert list_folders(tmp_path) == ["a b"]


def test_links_are_followed(tmp_path):
    touch(tmp_path, "store/cat/1.jpg", "train/dog/1.jpg")
    (tmp_path / "train/cat").symlink_to(tmp_path / "store/cat")
    (tmp_path / "train/dog/2.jpg").symlink_to("1.jpg")
    assert list(list_images(tmp_path / "train")) == ["cat/1.jpg", "dog/1.jpg", "dog/2.jpg"]


@pytest.mark.parametrize(("target", "cause"), [("unmounted", "does not exist"), ("..", "contains it"), ("link", "")])
def test_a_link_that_leads_nowhere_or_in_a_circle_is_named(tmp_path, target, cause):
    touch(tmp_path, "dog/1.jpg")
    (tmp_path / "dog/link").symlink_to(target)
    with pytest.raises(InputError, match=f"dog/link.*{cause}"):
        list(list_images(tmp_path))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_lines_keep_their_numbers_however_they_were_saved(tmp_path, ending, encoding):
    (tmp_path / "list").write_bytes(ending.join(["a é.jpg 1 ", "", " \t", "b.jpg 2", ""]).encode(encoding))
    assert read_lines(tmp_path / "list") == [(1, "a é.jpg 1"), (4, "b.jpg 2")]


def test_text_in_another_encoding_is_refused_by_name(tmp_path):
    (tmp_path / "list.txt").write_text("a.jpg", encoding="utf-16")
    with pytest.raises(InputError, match=r"list\.txt is not UTF-8"):
        read_lines(tmp_path / "list.txt")


def test_a_string_table_equals_a_list():
    generator = random.Random(0)
    letters = ["a", " ", "é", "猫", "/", os.fsdecode(b"\xff")]
    strings = ["".join(generator.choices(letters, k=generator.randrange(5))) for _ in range(200)]
    table = StringTable(iter(strings))
    assert list(table) == strings and table[-1] == strings[-1]
    assert len(StringTable([])) == 0
