import numpy as np
import pytest
from PIL import Image

from safetrain import InputError
from safetrain.data import read_label_map, read_rgb

COLOUR = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
GREY = COLOUR[..., 0]
GREY_AS_RGB = np.stack([GREY] * 3, -1)


def palette_image():
    image = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    image.putpalette(COLOUR.tobytes())
    image.info["transparency"] = bytes(range(48))
    return image


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("image", "format", "expected"),
    [
        (Image.fromarray(COLOUR), "PNG", COLOUR),
        (Image.fromarray(GREY), "PNG", GREY_AS_RGB),
        (Image.fromarray(np.dstack([COLOUR, GREY])), "PNG", COLOUR),
        (Image.fromarray(np.dstack([GREY, COLOUR[..., 1]])), "PNG", GREY_AS_RGB),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "PNG", GREY_AS_RGB),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "TIFF", GREY_AS_RGB),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "PPM", GREY_AS_RGB),
        (Image.fromarray(COLOUR).convert("CMYK"), "TIFF", COLOUR),
        (palette_image(), "PNG", COLOUR),
    ],
    ids=["rgb", "grey", "alpha", "grey-alpha", "16-bit-png", "16-bit-tiff", "16-bit-pgm", "cmyk", "palette"],
)
def test_every_kind_of_pixel_becomes_the_same_rgb_whatever_the_file_is_called(tmp_path, image, format, expected):
    image.save(tmp_path / "x.JPEG", format)
    assert np.array_equal(read_rgb(tmp_path / "x.JPEG"), expected)


def test_a_cmyk_jpeg_is_not_inverted(tmp_path):
    Image.new("RGB", (8, 8), (200, 30, 90)).convert("CMYK").save(tmp_path / "x.jpg", quality=100)
    assert np.allclose(read_rgb(tmp_path / "x.jpg"), (200, 30, 90), atol=2)


def test_exif_rotation_is_applied_only_on_request(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # turn a quarter clockwise
    Image.fromarray(COLOUR).save(tmp_path / "x.png", exif=exif)
    assert np.array_equal(read_rgb(tmp_path / "x.png"), COLOUR)
    assert np.array_equal(read_rgb(tmp_path / "x.png", upright=True), np.rot90(COLOUR, -1))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "WEBP"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.7])
def test_a_truncated_file_is_named(tmp_path, format, kept):
    path = tmp_path / "cut short.jpg"
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)).save(path, format)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=r"cannot read the image .*cut short\.jpg"):
        read_rgb(path)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_pixels_with_no_known_range_are_refused_not_read_as_black(tmp_path, dtype):
    Image.fromarray(GREY.astype(dtype)).save(tmp_path / "x.tif")
    with pytest.raises(InputError, match="32-bit"):
        read_rgb(tmp_path / "x.tif")


def test_label_maps_give_their_indices(tmp_path):
    indices = np.arange(48, dtype=np.uint8).reshape(6, 8)
    for image in (palette_image(), Image.fromarray(indices), Image.fromarray(indices).convert("RGB")):
        image.save(tmp_path / "x.png")
        assert np.array_equal(read_label_map(tmp_path / "x.png"), indices)
    Image.fromarray(indices > 9).save(tmp_path / "x.png")
    assert read_label_map(tmp_path / "x.png").sum(dtype=np.int64) == 38
    Image.fromarray(COLOUR).save(tmp_path / "x.png")
    with pytest.raises(InputError, match="colour picture"):
        read_label_map(tmp_path / "x.png")
