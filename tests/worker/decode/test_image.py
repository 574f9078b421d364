import io

import numpy as np
import pytest
from PIL import Image

from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.recipe import read_recipe
from modeldrop.runtimes.base import Signature, TensorSpec
from modeldrop.worker.decode.image import MAX_SIDE, PictureInput, picture_format
from rigs import memory, models
from rigs.pictures import quadrants, saved

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (75, 100, 3), np.uint8))


def read(data, shape=(1, 28, 28, 3), datatype="UINT8", **picture):
    signature = Signature("", (TensorSpec("x", datatype, shape),), ())
    reader = PictureInput(signature, read_recipe({"picture": picture}).picture, 10**6)
    pixels, placement = reader.read(data, picture_format(data))
    return pixels[0], placement


def test_crop_fraction_is_torchvisions_resize_and_centre_crop():
    # Resize(32) makes 100 x 75 into 42 x 32, and CenterCrop(28) then cuts from 7, 2.
    expected = np.asarray(NOISE.resize((42, 32), Image.Resampling.BICUBIC))[2:30, 7:35]
    pixels, placement = read(saved(NOISE, "PNG"), crop_fraction=0.875, filter="bicubic")
    assert np.abs(pixels.astype(int) - expected).max() <= 1
    assert placement.point(0, 1) == pytest.approx((7 / 42, 30 / 32), abs=1e-4)


@pytest.mark.parametrize(("max_side", "shape"), [(99, (30, 40, 3)), (20, (15, 20, 3))])
def test_cover_keeps_the_pictures_shape(max_side, shape):
    picture = {"resize": "cover", "width": 30, "height": 30, "max_side": max_side}
    assert read(saved(NOISE, "PNG"), (1, -1, -1, 3), **picture)[0].shape == shape


def test_mean_and_std_follow_the_scale_as_on_a_model_card():
    data = saved(Image.new("RGB", (9, 9), (255, 51, 0)), "PNG")
    card = {"scale": 1 / 255, "mean": [0.5, 0.4, 0.3], "std": [0.25, 0.2, 0.1]}
    assert read(data, datatype="FP32", **card)[0][0, 0] == pytest.approx([2, -1, -3])
    assert read(data, datatype="FP32", scale=1 / 255)[0][0, 0] == pytest.approx([1, 0.2, 0])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "exif",
    [
        b"Exif\0\0rubbish!",
        b"Exif\0\0MM\0*\xff\xff\xff\xff",
        b"Exif\0\0MM\0*\0\0\0\x08\xff\xff\x01\x12",
        b"Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x02\0\0\0\x04top\0\0\0\0\0",
    ],
)
def test_bad_exif_does_not_spoil_a_picture(kind, exif):
    plain, spoilt = saved(quadrants(), kind), saved(quadrants(), kind, exif=exif)
    assert (read(spoilt)[0] == read(plain)[0]).all()


def test_picture_that_is_cut_short_does_not_pass_for_one_with_bad_exif():
    with pytest.raises(Rejected, match="cut short"):
        read(saved(NOISE, "PNG")[:-5000])


@pytest.mark.parametrize("resize", ["stretch", "letterbox", "crop"])
def test_picture_of_any_shape_stays_within_the_stated_memory(start, tmp_path, resize, scale):
    model = models.fixed(tmp_path / "m", [1, 640, 640, 3], {"y": [[1.0]]})
    worker = start(model, {"picture": {"resize": resize, "filter": "lanczos"}})
    worker.result(saved(quadrants(), "PNG"))
    side = scale(1500, 7000)
    pictures = [("PNG", "RGBA", (1, MAX_SIDE)), ("BMP", "RGB", (MAX_SIDE, 1))]
    if resize == "stretch":
        pictures += [("PNG", mode, (side, side)) for mode in ("RGBA", "LA", "I;16")]
        pictures += [("JPEG", "CMYK", (side, side)), ("WEBP", "RGBA", (side, side))]
    turned = Image.Exif()
    turned[0x0112] = 6
    for kind, mode, size in pictures:
        options = {"exif": turned} if size == (side, side) else {}
        data = saved(Image.new(mode, size), kind, progressive=True, method=0, **options)
        memory.reset_peak(pid := worker.worker.pid)
        before = memory.resident(pid)
        worker.result(data)
        allowed = (17 if kind == "WEBP" else 9) * size[0] * size[1] + len(data) + 40 * 640 * 640
        assert memory.peak(pid) - before <= allowed + 32 * memory.MIB, (kind, mode, size)


def test_picture_of_one_very_long_column_is_refused_unread(start, tmp_path):
    worker, png = start(models.identity(tmp_path / "m", [1, 8, 8, 3], "uint8")), io.BytesIO()
    Image.new("1", (1, MAX_SIDE + 1)).save(png, "PNG")
    failure = worker.failure(png.getvalue())
    assert (failure.code, "the limit for one side" in failure.error) == ("too_large", True)
