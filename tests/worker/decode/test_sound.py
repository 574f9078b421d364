import base64
import subprocess
import sys

import numpy as np
import pytest

from modeldrop.protocol.errors import Rejected
from modeldrop.worker.decode.resampling import Resampler
from rigs import models
from rigs.sounds import plain_wav, saved, tone
from rigs.worker import RunningWorker, load_of

RATE = 16000
WAVE = tone(RATE, 5)
INT16, INT24 = ((WAVE * 2**bits).astype(kind) for bits, kind in ((15, "<i2"), (23, "<i4")))
FLAC, AIFF = saved(WAVE, RATE, "FLAC"), saved(WAVE, RATE, "AIFF")
ID3 = b"ID3\3\0\0\0\0\1\0" + bytes(128)


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    """Answers with the windows that the model was given."""
    model = models.identity(tmp_path_factory.mktemp("echo") / "m", [1, 1600])
    with RunningWorker(
        load_of(model, {"sound": {"rate": RATE}}, max_tensor_bytes=4 << 20)
    ) as worker:
        yield worker


FORMS = {
    "FLAC": (FLAC, 1e-4),
    "FLAC from a pipe": (FLAC[:21] + bytes([FLAC[21] & 0xF0, 0, 0, 0, 0]) + FLAC[26:], 1e-4),
    "FLAC in base64": ({"audio": base64.b64encode(FLAC).decode()}, 1e-4),
    "Ogg Vorbis": (saved(WAVE, RATE, "OGG"), 0.05),
    "Ogg Opus": (saved(WAVE, RATE, "OGG", "OPUS"), 0.1),
    "MP3": (saved(WAVE, RATE, "MP3"), 0.05),
    "MP3 in base64": (base64.b64encode(saved(tone(44100, 5), 44100, "MP3")), 0.05),
    "AIFF from a pipe": (AIFF[:42] + b"\x7f\0\0\x08" + AIFF[46:], 1e-4),
    "RF64": (saved(WAVE, RATE, "RF64"), 1e-4),
    "RIFX": (saved(WAVE, RATE, "WAV", "PCM_16", endian="BIG"), 1e-4),
    "AIFF": (AIFF, 1e-4),
    "mu-law": (saved(WAVE, RATE, "WAV", "ULAW"), 0.02),
    "20 bits": (
        plain_wav((INT24 << 8).view("u1").reshape(-1, 4)[:, 1:].copy().view("V3"), RATE, 20),
        1e-4,
    ),
    "arecord S24_LE": (plain_wav(INT24, RATE, 24), 1e-6),
    "S24_LE with a zero top byte": (plain_wav(INT24 & 0xFFFFFF, RATE, 24), 1e-6),
    "24 high bits of 32": (plain_wav(INT24 << 8, RATE, 24), 1e-6),
    "arecord into a pipe": (plain_wav(INT16, RATE, 16, 2**31), 1e-4),
    "length left at 0": (plain_wav(INT16, RATE, 16, 0), 1e-4),
    "stereo at 44.1 kHz": (saved(tone(44100, 5)[:, None] * [0.5, 1.5], 44100), 1e-4),
    "8 kHz": (saved(tone(8000, 5), 8000), 1e-4),
}


@pytest.mark.parametrize("form", FORMS)
def test_whole_sound_is_heard_in_any_form(echo, form):
    payload, tolerance = FORMS[form]
    heard = echo.outputs(payload)["y"]
    assert heard.shape == (50, 1600)
    # A filter and a lossy codec ring where the tone starts and stops.
    assert np.abs(heard.ravel() - WAVE)[400:-400].max() < tolerance


@pytest.mark.parametrize(
    ("payload", "code", "words"),
    [
        (FLAC[: len(FLAC) // 2], "bad_input", "cut short"),
        (FORMS["Ogg Vorbis"][0][:-900], "bad_input", "cut short"),
        (plain_wav(INT16[:0], RATE, 16), "bad_input", "no sound"),
        (plain_wav(INT16, 500, 16), "bad_input", "500 Hz"),
        (saved(np.full(9, np.nan), RATE), "bad_input", "not numbers"),
        (saved(np.zeros(70 * RATE), RATE, "FLAC"), "too_large", "limit is 66 s"),
    ],
    ids=["cut FLAC", "cut Ogg", "empty", "slow", "NaN", "long silence"],
)
def test_bad_sound_is_told_why(echo, payload, code, words):
    failure = echo.failure(payload)
    assert (failure.code, words in failure.error) == (code, True), failure


@pytest.mark.parametrize("form", ["MP3", "RF64", "RIFX", "AIFF", "Ogg Opus", "mu-law"])
def test_cut_sound_is_refused_in_any_form(echo, form):
    whole = FORMS[form][0]
    failure = echo.failure(whole[: len(whole) * 3 // 4])
    assert (failure.code, "cut short" in failure.error) == ("bad_input", True), failure


@pytest.mark.parametrize("kind", ["MP3", "OGG"])
def test_joined_files_are_not_heard_in_part(echo, kind):
    one = saved(tone(RATE, 20), RATE, kind)
    assert "several files joined" in echo.failure(one + one).error


@pytest.mark.parametrize(
    ("before", "after"), [(b"", b""), (ID3, b"TAG" + bytes(125))], ids=["bare", "tagged"]
)
def test_mp3_of_variable_bit_rate_from_a_pipe_is_heard_to_its_end(echo, before, after):
    # Noise takes more bits than the tone, so the first frame makes the file seem shorter.
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, RATE // 2)
    counted = saved(np.concatenate([noise, WAVE]), RATE, "MP3")
    assert len(echo.outputs(before + counted + after)["y"]) == 55
    uncounted = counted[counted.index(b"\xff\xf3", 100) :]
    assert 55 <= len(echo.outputs(before + uncounted + after)["y"]) <= 57


@pytest.mark.parametrize(("samples", "last_starts"), [(4000, 3200), (3300, 1700)])
def test_last_window_is_filled_with_silence_only_if_it_is_half_full(echo, samples, last_starts):
    ramp = np.linspace(0.1, 0.9, samples, dtype=np.float32)
    last = echo.outputs(saved(ramp, RATE))["y"][2]
    assert last.tolist() == np.pad(ramp, (0, 1600))[last_starts : last_starts + 1600].tolist()


@pytest.mark.parametrize(("rate", "to_rate"), [(44100, 16000), (8000, 48000), (22051, 16000)])
def test_resampling_does_not_depend_on_how_the_sound_is_cut(rate, to_rate):
    wave = tone(rate, 3) + (tone(rate, 3, 9000) if rate > to_rate else 0)
    resampler, cuts = Resampler(rate, to_rate), [1, 700, 701, 5000, 20000]
    heard = np.concatenate([*map(resampler.feed, np.split(wave, cuts)), resampler.finish()])
    assert len(heard) == 3 * to_rate
    assert np.abs(heard - tone(to_rate, 3))[1000:-1000].max() < 1e-3


@pytest.mark.parametrize(
    ("shape", "sound", "words"),
    [
        ([1, 1600], {"hop_s": 0.2}, "would skip sound"),
        ([1, 1600], {"window_s": 0.2}, "do not fit input"),
        ([-1], {"context_s": 0.01}, "needs windows"),
        ([1, 49, 10], {}, r"features in \[code\]"),
    ],
)
def test_windows_that_do_not_fit_the_model_are_refused(start, tmp_path, shape, sound, words):
    with pytest.raises(Rejected, match=words):
        start(models.identity(tmp_path / "m", shape), {"sound": {"rate": RATE, **sound}})


def test_libsndfile_is_not_loaded_before_the_first_sound():
    program = "import sys, modeldrop.worker.handler; sys.exit('soundfile' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
