import numpy as np
import pytest
from PIL import Image
from safetrain.recipes.overlay import colour, output_path, overlay

from safetrain import InputError


def test_only_labelled_pixels_are_tinted():
    pixels = np.asarray(overlay(Image.new("L", (3, 1), 100), np.array([[0, 1, 300]]), alpha=0.25))[0]
    assert pixels[0].tolist() == [100, 100, 100]
    np.testing.assert_allclose(pixels[1:], 75 + 0.25 * np.array([colour(1), colour(300)]), atol=1)


def test_labels_have_their_own_colours():
    assert len({colour(label) for label in range(1, 101)}) == 100


def test_outputs_mirror_their_inputs_and_stay_apart(tmp_path):
    paths = [output_path(tmp_path, name, ".png") for name in ("/x/a.jpg", "x/a.png", "a.jpg")]
    assert paths == [tmp_path / "x/a.jpg.png", tmp_path / "x/a.png.png", tmp_path / "a.jpg.png"]
    assert (tmp_path / "x").is_dir()


@pytest.mark.parametrize("name", ["../a.jpg", "x/../../a.jpg", "", "/"])
def test_outputs_stay_inside_the_folder(tmp_path, name):
    with pytest.raises(InputError, match="would not lie inside"):
        output_path(tmp_path / "predictions", name, ".png")
