"""A camera's frame as a job. FFmpeg writes the frames, and says which colours they hold."""

import io

import av
import numpy as np
import pytest
from PIL import Image

from modeldrop.protocol.errors import Rejected
from modeldrop.worker.decode.frame import Frame
from modeldrop.worker.decode.image import upright_pixels
from modeldrop.worker.ipc import Kind
from rigs import models
from rigs.pictures import quadrants, saved


def y4m(image, pixel_format="yuv420p"):
    file = io.BytesIO()
    with av.open(file, "w", "yuv4mpegpipe") as video:
        stream = video.add_stream("wrapped_avframe", 25)
        stream.width, stream.height, stream.pix_fmt = *image.size, pixel_format
        video.mux(stream.encode(av.VideoFrame.from_image(image)))
    return file.getvalue()


def difference(ours, theirs):
    return np.abs(np.asarray(ours, int) - np.asarray(theirs, int))


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuvj420p", "yuv422p", "yuv444p"])
@pytest.mark.parametrize("size", [(96, 64), (97, 65)])
def test_frame_has_the_colours_of_the_picture_that_ffmpeg_made_it_from(pixel_format, size):
    image = quadrants(*size)
    pixels = upright_pixels(y4m(image, pixel_format), "Y4M", 10**6)
    assert np.percentile(difference(pixels, image), 85) <= 2


def test_small_part_of_a_large_frame_is_that_of_the_picture(corpus):
    image = Image.open(corpus / "inputs/parrot.jpg").resize((1920, 1080))
    frame, smooth = Frame(y4m(image), "RGB", 10**7), Image.Resampling.BILINEAR
    for box in ((0, 0, 1920, 1080), (700.5, 101, 1500, 900), (900, 500, 1000, 560)):
        ours, theirs = (each.resize((224, 224), smooth, box) for each in (frame, image))
        assert difference(ours, theirs).mean() < 3


@pytest.mark.parametrize(
    ("spoil", "code"),
    [
        (lambda data: data[:-1], "bad_input"),
        (lambda data: data + data[data.index(b"FRAME") :], "bad_input"),
        (lambda data: data.replace(b"C420jpeg", b"C420p10"), "bad_input"),
        (lambda data: data.replace(b"W96", b"W-96"), "bad_input"),
        (lambda data: data.replace(b"W96", b"W96000000"), "too_large"),
        (lambda data: data[:12], "bad_input"),
    ],
)
def test_damaged_frame_is_refused(spoil, code):
    with pytest.raises(Rejected) as raised:
        Frame(spoil(y4m(quadrants())), "RGB", 10**6)
    assert raised.value.code == code


def test_worker_reads_a_frame_as_a_picture_and_can_make_a_jpeg_of_it(start, tmp_path):
    recipe = {"picture": {"mean": [0], "std": [1], "resize": "letterbox"}}
    worker, image = start(models.identity(tmp_path / "m", [1, 32, 32, 3]), recipe), quadrants()
    ours, theirs = (worker.outputs(job)["y"] for job in (y4m(image), saved(image, "PNG")))
    assert np.percentile(difference(ours, theirs), 80) <= 2
    jpeg = Image.open(io.BytesIO(worker.call(Kind.JPEG, None, y4m(image)).body))
    assert (jpeg.format, jpeg.size) == ("JPEG", image.size)
    assert np.median(difference(jpeg, image)) <= 2
