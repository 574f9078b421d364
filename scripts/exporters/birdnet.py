"""BirdNET 2.4 (CC BY-NC-SA), as the birdnetlib package ships it, against that package."""

import contextlib
import io
import sys
import types
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from exporters.common import CORPUS, ROOT, Verdict, predict

_RATE, _TOP_K = 48_000, 20


def compare(folder: Path) -> Iterator[Verdict]:
    import librosa
    import soundfile
    from ai_edge_litert import interpreter

    # birdnetlib knows LiteRT's interpreter only by its former name.
    sys.modules["tflite_runtime"] = types.SimpleNamespace(interpreter=interpreter)
    sys.modules["tflite_runtime.interpreter"] = interpreter
    from birdnetlib import Recording, analyzer

    speech = CORPUS.parent / "exports/speech_after_silence.wav"
    sounds = {
        "speech": librosa.load(speech, sr=_RATE)[0][: 9 * _RATE],
        # Its last window is two thirds full.
        "whistles": _whistles(14, _RATE),
    }
    files = [folder / f"{name}.wav" for name in sounds]
    for path, sound in zip(files, sounds.values(), strict=True):
        soundfile.write(path, sound, _RATE)
    files.append(folder / "whistles-44100.flac")
    soundfile.write(files[-1], _whistles(12, 44_100), 44_100)
    options = "--recipe", ROOT / "configs/recipes/birdnet.toml", "--labels", analyzer.LABEL_PATH
    results = predict(analyzer.MODEL_PATH, files, *options, "--parameter", f"top_k={_TOP_K}")
    for path, result in zip(files, results, strict=True):
        with contextlib.redirect_stdout(io.StringIO()):
            theirs = analyzer.Analyzer()
            recording = Recording(theirs, str(path))
            recording.read_audio_data()
        scores = [theirs.predict(chunk)[0] for chunk in recording.chunks]
        apart, agreed = 0.0, 0
        for segment, expected in zip(result["segments"], scores, strict=True):
            found = segment["predictions"]
            apart = max(apart, *(abs(each["score"] - expected[each["index"]]) for each in found))
            agreed += found[0]["label"] == theirs.labels[expected.argmax()]
        detail = (
            f"top class in {agreed} of {len(scores)} windows, scores of up to "
            f"{np.max(scores):.2f} within {apart:.1e}"
        )
        yield Verdict(f"BirdNET, {path.name}", agreed == len(scores) and apart < 0.01, detail)


def _whistles(seconds: int, rate: int) -> np.ndarray:
    """Phrases of sliding notes over a little noise, which the model takes for various birds."""
    random = np.random.default_rng(0)
    sound, time = random.normal(0, 0.003, seconds * rate), np.arange(rate // 4) / rate
    for start in range(0, len(sound) - len(time), rate // 2):
        if start % (3 * rate) == 0:
            hertz, slide = random.uniform(1500, 6000), random.uniform(-4000, 4000)
        note = np.sin(2 * np.pi * (hertz + slide * time) * time) * np.hanning(len(time))
        sound[start : start + len(time)] += 0.3 * note
    return sound
