import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from rigs import models
from rigs.pictures import CORNERS, quadrants, saved
from rigs.worker import RunningWorker, load_of


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    """Answers with the 8 x 8 pixels that the model was given."""
    model = models.identity(tmp_path_factory.mktemp("mirror") / "m", [1, 8, 8, 3], "uint8")
    with RunningWorker(load_of(model, max_picture_pixels=1_000_000)) as worker:
        yield worker


def corners(worker, payload):
    return worker.outputs(payload)["y"][0, [0, 0, -1, -1], [0, -1, 0, -1]].astype(int)


PNG = saved(quadrants(), "PNG")
TEXT = base64.b64encode(PNG).decode()
FORMS = {
    "JPEG": saved(quadrants(), "JPEG"),
    "large JPEG": saved(quadrants(1000, 900), "JPEG"),
    "progressive": saved(quadrants(), "JPEG", progressive=True),
    "CMYK": saved(quadrants().convert("CMYK"), "JPEG"),
    "palette": saved(quadrants().quantize(4), "PNG"),
    "alpha": saved(quadrants().convert("RGBA"), "PNG"),
    "BMP": saved(quadrants(), "BMP"),
    "WebP": saved(quadrants(), "WEBP", lossless=True),
    "base64": base64.encodebytes(PNG),
    "base64 in JSON": {"image": TEXT},
    "data URL": {"payload": f"data:image/png;base64,{TEXT}"},
    "BYTES input": {"inputs": [{"name": "f", "datatype": "BYTES", "shape": [1], "data": [TEXT]}]},
    "Node.js Buffer": {"payload": {"type": "Buffer", "data": list(PNG)}},
}


@pytest.mark.parametrize("form", FORMS)
def test_picture_gives_the_same_pixels_in_any_form(mirror, form):
    assert corners(mirror, FORMS[form]) == pytest.approx(np.array(CORNERS), abs=6)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_picture_is_turned_upright(mirror, kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(quadrants(), kind, exif=exif)
    upright = saved(ImageOps.exif_transpose(Image.open(io.BytesIO(data))), "PNG")
    assert corners(mirror, data) == pytest.approx(corners(mirror, upright), abs=6)


@pytest.mark.parametrize(
    ("image", "level"),
    [
        (Image.new("L", (9, 9), 77), 77),
        (Image.new("1", (9, 9), 1), 255),
        (Image.fromarray(np.full((9, 9), 77 * 257, np.uint16)), 77),
        (Image.new("LA", (9, 9), (77, 0)), 255),
    ],
)
def test_grey_depths_are_scaled_and_transparency_is_white(mirror, image, level):
    assert (corners(mirror, saved(image, "PNG")) == level).all()


def test_bomb_and_damaged_pictures_are_refused(mirror):
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + PNG[24:29]
    bomb = PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]
    assert mirror.failure(bomb)[:2] == (
        "too_large",
        "the picture has 60000 x 60000 pixels, and the limit is 1000000",
    )
    for form in ("JPEG", "palette", "BMP", "WebP"):
        failure = mirror.failure(FORMS[form][: len(FORMS[form]) * 2 // 3])
        assert (failure.code, "cut short" in failure.error) == ("bad_input", True)


def test_scaling_is_never_guessed(start, tmp_path):
    worker = start(models.identity(tmp_path / "m", [1, 8, 8, 3]))
    assert "--mean and --std" in worker.failure(PNG).error


def test_channels_are_ordered_scaled_and_laid_out_as_the_recipe_says(start, tmp_path):
    picture = {"channels": "bgr", "mean": [1, 2, 3], "std": [2, 4, 8], "width": 6, "height": 4}
    worker = start(models.identity(tmp_path / "m", [1, 3, -1, -1]), {"picture": picture})
    planes = worker.outputs(saved(Image.new("RGB", (9, 9), (83, 42, 21)), "PNG"))["y"]
    assert planes.shape == (1, 3, 4, 6)
    assert (planes == 10).all()


def test_pixels_are_scaled_and_quantised_together(start, tmp_path):
    model = models.identity(tmp_path / "m", [1, 1, 256, 1], "int8", (1 / 100, -20))
    worker = start(model, {"picture": {"mean": 127.5, "std": 127.5}})
    ramp = np.arange(256, dtype=np.uint8)[None]
    got = worker.outputs(saved(Image.fromarray(ramp), "PNG"))["y"].ravel()
    assert got.tolist() == np.rint((ramp[0] - 127.5) / 127.5 * 100 - 20).tolist()


@pytest.mark.parametrize(
    ("resize", "column", "row"),
    [
        ("stretch", [50] * 8, [50, 50, 200, 200, 200, 200, 50, 50]),
        ("crop", [200] * 8, [200] * 8),
        ("letterbox", [9, 9, 50, 50, 50, 50, 9, 9], [50, 50, 200, 200, 200, 200, 50, 50]),
    ],
)
def test_wide_picture_is_stretched_cropped_or_letterboxed(start, tmp_path, resize, column, row):
    recipe = {"picture": {"resize": resize, "filter": "nearest", "fill": 9}}
    worker = start(models.identity(tmp_path / "m", [1, 8, 8], "uint8"), recipe)
    pixels = np.full((16, 32), 50, np.uint8)
    pixels[:, 8:24] = 200
    got = worker.outputs(saved(Image.fromarray(pixels), "PNG"))["y"][0]
    assert (got[:, 0].tolist(), got[4].tolist()) == (column, row)


def tone(rate, seconds=0.1, hertz=400):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


def wav(wave, rate, bits, channels=1, floats=False, extensible=False):
    wave = wave.repeat(channels)
    if floats:
        data = wave.astype(f"<f{bits // 8}").tobytes()
    elif bits == 8:
        data = np.rint(wave * 128 + 128).astype(np.uint8).tobytes()
    else:
        data = (wave * 2**31).astype("<i4").view(np.uint8).reshape(-1, 4)[:, -bits // 8 :].tobytes()
    encoding, frame = 3 if floats else 1, channels * bits // 8
    layout = struct.pack(
        "<HHIIHH", 0xFFFE if extensible else encoding, channels, rate, rate * frame, frame, bits
    )
    if extensible:
        layout += struct.pack("<HHIH14x", 22, bits, 0, encoding)
    chunks = [(b"LIST", b"odd"), (b"fmt ", layout), (b"data", data)]
    body = b"".join(n + struct.pack("<I", len(c)) + c + bytes(len(c) % 2) for n, c in chunks)
    return b"RIFF" + struct.pack("<I", len(body) + 4) + b"WAVE" + body


@pytest.fixture(scope="module")
def ear(tmp_path_factory):
    model = models.identity(tmp_path_factory.mktemp("ear") / "m", [1, 1600])
    with RunningWorker(load_of(model, {"sound": {"rate": 16000}})) as worker:
        yield worker


@pytest.mark.parametrize(
    ("rate", "bits", "options"),
    [
        (16000, 16, {}),
        (8000, 8, {}),
        (44100, 16, {"channels": 2}),
        (48000, 24, {"channels": 6, "extensible": True}),
        (22050, 32, {}),
        (96000, 32, {"floats": True}),
        (16000, 64, {"floats": True, "extensible": True}),
    ],
)
def test_sound_gives_the_same_waveform_in_any_form(ear, rate, bits, options):
    heard = ear.outputs(wav(tone(rate), rate, bits, **options))["y"][0]
    assert heard == pytest.approx(tone(16000), abs=0.01)


def test_sound_is_filtered_and_cut_or_filled_to_length(ear):
    assert np.abs(ear.outputs(wav(tone(48000, hertz=12000), 48000, 16))["y"]).max() < 0.01
    long, short = (ear.outputs(wav(tone(16000, s), 16000, 16))["y"][0] for s in (1, 0.05))
    assert long == pytest.approx(tone(16000), abs=1e-4)
    assert short == pytest.approx(np.pad(tone(16000, 0.05), (0, 800)), abs=1e-4)
    assert "cut short" in ear.failure(wav(tone(16000), 16000, 16)[:-9]).error
