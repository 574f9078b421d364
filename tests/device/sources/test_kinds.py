"""Each kind of source through a real reader, and the commands that use one."""

import asyncio
import contextlib
import http.server
import json
import ssl
import threading
import time

import av
import numpy as np
import pytest
from PIL import Image

from modeldrop.config.loading import load_config
from modeldrop.config.settings import Config
from modeldrop.fleet.inference.video import frames_in
from modeldrop.protocol.errors import Rejected
from modeldrop.reader.display import View
from modeldrop.reader.pixels import as_job
from modeldrop.reader.sound import joined
from modeldrop.tools import enroll, source_access
from modeldrop.tools.doctor.files import check_streams
from modeldrop.tools.doctor.sources import check_sources
from modeldrop.worker import sandbox
from modeldrop.worker.decode.image import upright_pixels
from rigs import models
from rigs.cameras import clip, frames
from rigs.certificates import Authority
from rigs.pictures import quadrants, saved

JPEG = saved(quadrants(), "JPEG")
NOISY_JPEG = saved(Image.effect_noise((96, 64), 50).convert("RGB"), "JPEG")


class WebCamera(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        is_stream = self.path in ("/mjpeg", "/garbage", "/halves")
        self.send_response(401 if "locked" in self.path else 200)
        if is_stream:
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        body = JPEG if self.path in ("/mjpeg", "/snapshot.jpg") else b"<html>Log in</html>"
        if self.path == "/halves":
            body = NOISY_JPEG[: len(NOISY_JPEG) // 2]
        elif self.path == "/page":
            self.send_header("Content-Length", len(body))
        self.end_headers()
        part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n"
        with contextlib.suppress(OSError):
            while is_stream:
                self.wfile.write(part % (len(body), body))
                time.sleep(0.02)
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def web_camera(tls=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), WebCamera) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http{'s' if tls else ''}://me:hunter2@127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def web():
    with web_camera() as url:
        yield url


def raw_video(path, pixel_format, codec="rawvideo"):
    """By default uncompressed, as most V4L2 cameras give it."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 25)
        stream.width, stream.height, stream.pix_fmt = 96, 64, pixel_format
        file.mux(stream.encode(av.VideoFrame.from_image(quadrants())) + stream.encode(None))
    return f"file:{path}"


@pytest.mark.parametrize(
    "kind", ["/mjpeg", "/snapshot.jpg", "yuyv422", "rgb24", "yuv420p10le libx265"]
)
def test_source_gives_frame_after_frame_in_its_own_colours(kind, web, tmp_path):
    source = web + kind if "/" in kind else raw_video(tmp_path / "raw.nut", *kind.split())
    for pixels in asyncio.run(asyncio.wait_for(frames(source, 3), 30)):
        assert np.percentile(np.abs(pixels - np.asarray(quadrants(), int)), 80) <= 3


@pytest.mark.parametrize("form", ["yuv420p", "yuvj422p"])
@pytest.mark.parametrize(("least_side", "side"), [(16, 4), (20, 2), (33, 1)])
def test_frame_is_reduced_by_averaging_squares_that_divide_it(form, least_side, side):
    noise = np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype=np.uint8)
    picture = Image.fromarray(noise).resize((96, 64), Image.Resampling.BICUBIC)
    frame = av.VideoFrame.from_image(picture).reformat(format=form)
    job = b"".join(as_job(frame, View(), least_side))
    assert f"W{96 // side} H{64 // side} ".encode() in job
    luma = np.frombuffer(job.partition(b"FRAME\n")[2], np.uint8)[: 96 * 64 // side**2]
    whole = np.frombuffer(frame.planes[0], np.uint8).reshape(64, -1)[:, :96]
    means = whole.reshape(64 // side, side, -1, side).mean((1, 3))
    assert np.abs(luma - means.ravel()).max() <= 1


def test_frames_that_are_passed_over_leave_the_others_exact(tmp_path):
    path, scene = tmp_path / "b.mp4", np.asarray(quadrants().resize((296, 64)))
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", 100, options={"bf": "3", "b_strategy": "0", "g": "50"})
        stream.width, stream.height = 96, 64
        for left in range(200):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(scene[:, left : left + 96].copy())))
        file.mux(stream.encode(None))
    every = [upright_pixels(item.payload, "Y4M", 10**6).tobytes() for item in frames_in(path)]
    taken = {pixels.tobytes() for pixels in asyncio.run(frames(f"file:{path}", 12, pause_s=0.07))}
    assert len(taken) > 3 and taken <= set(every)


def assert_doctor_finds(expected):
    streams = [{"source": source, "model": "m"} for source in expected]
    config = Config(streams=streams, limits={"source_timeout_s": 1})
    for finding, text in zip(asyncio.run(check_sources(config)), expected.values(), strict=True):
        assert text in finding.detail and "hunter2" not in str(finding)
        assert finding.verdict == ("ok" if "gave" in text else "failed")


def test_doctor_takes_a_frame_or_names_the_fault_without_the_password(web):
    expected = {
        f"{web}/halves": "can be decoded",
        f"{web}/mjpeg": "gave a frame of 96 x 64",
        f"{web}/locked?token=hunter2": "refuses the login",
        f"{web}/page": "no video, picture or sound",
        f"{web}/garbage": "can be decoded",
        "alsa:null#rate=16000": "gave sound at 16000 Hz",
        "alsa:absent": "absent or busy",
        "/dev/video63": "No such file",
    }
    assert_doctor_finds(expected)


def test_camera_s_certificate_is_checked_unless_its_source_says_otherwise(tmp_path):
    authority, tls = Authority(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*authority.issue("camera"))
    with web_camera(tls) as url:
        expected = {
            f"{url}/mjpeg": "not trusted",
            f"{url}/mjpeg#ca_file={authority.certificate}": "gave a frame",
            f"{url}/mjpeg#verify=no": "gave a frame",
        }
        assert_doctor_finds(expected)


@pytest.mark.skipif(not sandbox.has_landlock(), reason="this kernel has no Landlock")
def test_reader_cannot_open_a_file_beside_its_source(tmp_path):
    raw_video(tmp_path / "other.nut", "rgb24")
    (playlist := tmp_path / "list.ffconcat").write_text("ffconcat version 1.0\nfile other.nut\n")
    with av.open(str(playlist)) as unconfined:
        assert next(unconfined.decode()).width == 96
    assert_doctor_finds({f"file:{playlist}": "may not open it"})


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("rtmp://me:hunter2@camera/live", "rtmp:// is no kind of source"),
        ("rtsp://me:hunter2/x@camera/live", "%2F"),
        ("rtsp://me:12#hunter2@camera/live", "%23"),
        ("rtsp:///hunter2", "needs a host"),
        ("rtsp://me:hunter2@camera#transport=quic", "rtsp://camera must be tcp or udp"),
        ("/dev/video0#zoom=2", "/dev/video0 takes only size"),
    ],
)
def test_malformed_source_is_refused_without_its_password(source, why):
    with pytest.raises(Rejected, match=why) as raised:
        load_config(None, {"streams": [f"{source}=m"]}, {})
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("stream", "why"),
    [
        ("http://camera/video?user=me&password=hunter2", "lack its =MODEL"),
        ({"topic": "rtsp://me:hunter2@camera/live", "model": "m"}, "give it as `source`"),
    ],
)
def test_password_is_not_taken_for_a_model_or_sent_to_the_broker_as_a_topic(stream, why):
    with pytest.raises(Rejected, match=why) as raised:
        load_config(None, {"streams": [stream]}, {})
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("query", ["action=stream", "640x480#"])
def test_source_may_have_a_query(query):
    (stream,) = load_config(None, {"streams": [f"http://camera/?{query}=m"]}, {}).streams
    assert (stream.source, stream.model) == (f"http://camera/?{query}", "m")


def test_file_that_is_given_as_a_topic_gets_a_warning(tmp_path, caplog):
    check_streams(load_config(None, {"streams": [f"{tmp_path}=m", "cameras/+=m"]}, {}))
    assert [message.rpartition(" ")[2] for message in caplog.messages] == [f"file:{tmp_path}"]


def test_enroll_opens_devices_and_hides_the_config_only_when_a_source_needs_it(
    tmp_path, public_key
):
    path, drop_in = tmp_path / "modeldrop/modeldrop.toml", tmp_path / source_access.DROP_IN

    def enrol(source):
        flags = {"broker": "mqtt://127.0.0.1", "trust": [public_key], "streams": [f"{source}=m"]}
        enroll.prepare(path, None, flags).write()
        return drop_in.read_text() if drop_in.exists() else "", path.stat().st_mode & 0o777

    text, mode = enrol("/dev/video0")
    assert "DeviceAllow=char-video4linux rw" in text and "alsa" not in text and mode == 0o644
    assert "SupplementaryGroups=audio" in enrol("alsa:default")[0]
    text, mode = enrol("rtsp://me:hunter2@camera/live")
    assert "chgrp" in text and "Device" not in text and mode == 0o640
    assert enrol("file:/srv/drop") == ("", 0o644)
    for source in ("file:/home/me/drop", "https://camera#ca_file=/home/me/ca.pem"):
        with pytest.raises(Rejected, match="cannot see /home"):
            enrol(source)


def test_predict_answers_each_frame_of_a_video_and_draws_it(fleet, tmp_path):
    video, out = clip(tmp_path / "in.mp4", [quadrants()], 1), tmp_path / "out.mp4"
    (tmp_path / "labels.txt").write_text("cat\ndog\n")
    model = models.fixed(tmp_path / "m.tflite", [1, 8, 8, 3], {"y": [[0.25, 0.75]]})
    options = ["--labels", tmp_path / "labels.txt", "--draw", out, "--json"]
    rows = list(map(json.loads, fleet.cli("predict", model, video, *options).stdout.splitlines()))
    assert [(r["frame"], r["predictions"][0]["label"]) for r in rows] == [
        (n, "dog") for n in range(25)
    ]
    with av.open(str(out)) as file:
        drawn = list(file.decode(video=0))
    assert [frame.time for frame in drawn] == pytest.approx([n / 25 for n in range(25)])
    change = np.abs(drawn[-1].to_ndarray(format="rgb24") - np.asarray(quadrants(), int))
    assert change[:8, :30].mean() > 30 > 5 > change[40:, :40].mean()


def test_sound_card_s_short_packets_are_joined_up_to_each_gap(tmp_path):
    ramp, starts = np.arange(3200, dtype=np.int16), [*range(0, 1120, 16), *range(9000, 11080, 16)]
    with av.open(tmp_path / "card.nut", "w") as card:
        stream = card.add_stream("pcm_s16le", 16000, layout="mono")
        for start, samples in zip(starts, ramp.reshape(-1, 1, 16), strict=True):
            frame = av.AudioFrame.from_ndarray(samples, "s16", "mono")
            frame.sample_rate, frame.pts = 16000, start
            card.mux(stream.encode(frame))
    with av.open(tmp_path / "card.nut") as card:
        frames = [f for p in joined(p for p in card.demux() if p.size) for f in p.decode()]
    spans = [(round(frame.time * 16000), frame.samples) for frame in frames]
    assert spans == [(0, 800), (800, 320), (9000, 800), (9800, 800)]
    assert list(np.hstack([frame.to_ndarray()[0] for frame in frames])) == list(range(2720))
