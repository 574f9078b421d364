"""Videos as phones and recorders write them: turned, mirrored, oblong, joined and cut short."""

import asyncio
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from modeldrop import Rejected
from modeldrop.fleet.inference.video import frames_in
from modeldrop.worker.decode.frame import Frame
from modeldrop.worker.decode.image import upright_pixels
from rigs.cameras import frames
from rigs.pictures import quadrants


def video(path, pictures, times=None, codec="libx264", form="yuv420p", prepare=None, **colours):
    """`times` are in 25ths of a second."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 25)
        (stream.width, stream.height), stream.pix_fmt = pictures[0].size, form
        if prepare:
            prepare(stream)
        for picture, time in zip(pictures, times or range(len(pictures)), strict=True):
            frame = av.VideoFrame.from_image(picture).reformat(format=form, **colours)
            if not stream.codec_context.is_open:
                stream.colorspace, stream.color_range = frame.colorspace, frame.color_range
            frame.pts, frame.time_base = time, Fraction(1, 25)
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return path


def first_frame(path):
    return upright_pixels(next(frames_in(path)).payload, "Y4M", 10**6)


def assert_shows(pixels, picture):
    assert pixels.shape == (picture.height, picture.width, 3)
    assert np.percentile(np.abs(pixels - np.asarray(picture, int)), 80) <= 3


@pytest.mark.parametrize("orientation", range(1, 9))
def test_frame_stands_as_pillow_would_show_it(orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    quadrants().save(path := tmp_path / "snapshot.jpg", exif=exif)
    with Image.open(path) as stored:
        assert_shows(first_frame(path), ImageOps.exif_transpose(stored))


@pytest.mark.parametrize("form", ["yuv420p", "yuv422p10le"])
@pytest.mark.parametrize("matrix", ["ITU601", "ITU709", "SMPTE240M", "BT2020"])
@pytest.mark.parametrize("levels", ["MPEG", "JPEG"])
def test_colours_follow_the_stated_matrix_and_range_at_an_odd_size(form, matrix, levels, tmp_path):
    picture, colours = quadrants(97, 65), {"dst_colorspace": matrix, "dst_color_range": levels}
    path = video(tmp_path / "v.mkv", [picture], codec="ffv1", form=form, **colours)
    assert_shows(first_frame(path), picture)


def test_turned_and_mirrored_video_of_oblong_pixels_is_read_as_a_player_shows_it(tmp_path):
    def prepare(stream):
        stream.set_display_rotation(90, hflip=True)
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    path = video(tmp_path / "v.mp4", [quadrants(128, 128)] * 5, prepare=prepare)
    shown = ImageOps.mirror(quadrants(256, 128).rotate(90, expand=True))
    for pixels in asyncio.run(frames(f"file:{path}", 3, least_side=64)):
        assert_shows(pixels, shown.reduce(2))
    frame, box = Frame(next(frames_in(path)).payload, "RGB", 10**6), (32, 96, 128, 256)
    part = frame.resize((48, 80), Image.Resampling.BILINEAR, box)
    assert_shows(np.asarray(part), shown.crop(box).reduce(2))


def test_video_plays_on_past_a_jump_in_its_times(tmp_path):
    shades = [Image.new("RGB", (32, 32), (level,) * 3) for level in (0, 255)]
    parts = [
        video(tmp_path / "part.ts", [shade] * 10, range(start, start + 10)).read_bytes()
        for shade, start in zip(shades, (0, 25 * 3600), strict=True)
    ]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(parts))
    taken = asyncio.run(asyncio.wait_for(frames(f"file:{path}", 20), 30))
    assert {round(pixels.mean() / 255) for pixels in taken} == {0, 1}


def test_recording_that_begins_between_keyframes_is_not_smeared_when_it_repeats(tmp_path):
    def prepare(stream):
        stream.options = {"x264-params": "keyint=8:bframes=0:intra-refresh=1"}

    scene = Image.effect_noise((40, 16), 80).convert("RGB").resize((160, 64))
    pictures = [scene.crop((2 * left, 0, 2 * left + 96, 64)) for left in range(28)]
    path = video(tmp_path / "v.ts", pictures, prepare=prepare)
    every = {upright_pixels(item.payload, "Y4M", 10**6).tobytes() for item in frames_in(path)}
    with av.open(str(path)) as file:
        start = [packet.pos for packet in file.demux()][3]
    path.write_bytes(path.read_bytes()[start:])
    assert {pixels.tobytes() for pixels in asyncio.run(frames(f"file:{path}", 25))} <= every


@pytest.mark.parametrize(
    ("name", "why"),
    [("v.mkv", r"cut short: it ends after [12]\.\d s of 4\.0 s"), ("v.mp4", "is damaged")],
)
def test_broken_video_gives_its_whole_frames_and_then_says_so(name, why, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(100, 32, 32, 3), dtype=np.uint8)
    path = video(tmp_path / name, list(map(Image.fromarray, noise)))
    assert len(list(frames_in(path))) == 100
    data, taken = path.read_bytes(), []
    half = len(data) // 2
    path.write_bytes(data[:half] + (bytes(1500) + data[half + 1500 :]) * (name == "v.mp4"))
    with pytest.raises(Rejected, match=why):
        taken.extend(frames_in(path))
    assert (90 if name == "v.mp4" else 40) < len(taken) < 100


def test_frames_keep_their_uneven_times_from_the_start_of_the_video(tmp_path):
    path = video(tmp_path / "v.ts", [quadrants()] * 4, [50, 51, 57, 100])
    assert [item.position["time_s"] for item in frames_in(path)] == [0, 0.04, 0.28, 2]
