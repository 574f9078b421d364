"""MFCC features for MLPerf Tiny's keyword spotter: 49 frames of 10, from one second at 16 kHz."""

import numpy as np

RATE, FRAME, HOP, FFT = 16_000, 480, 320, 512
BANDS, LOWEST_HZ, HIGHEST_HZ, COEFFICIENTS = 40, 20, 4000, 10


def mel(hertz):
    return 1127 * np.log1p(hertz / 700)


# Code outside the functions runs once, when the model is loaded.
hann = np.hanning(FRAME + 1)[:-1]
bins = mel(np.fft.rfftfreq(FFT, 1 / RATE))
edges = np.linspace(mel(LOWEST_HZ), mel(HIGHEST_HZ), BANDS + 2)
triangles = np.stack([np.interp(bins, edges[at : at + 3], [0, 1, 0]) for at in range(BANDS)], 1)
angles = np.pi / BANDS * np.outer(np.arange(BANDS) + 0.5, np.arange(COEFFICIENTS))
dct = 2 * np.cos(angles) / np.sqrt(2 * BANDS)


def prepare(job):
    """`job.sound` is one window. The device quantises what this returns."""
    sound = job.sound
    if sound.max() > 0:
        sound /= sound.max()
    frames = np.lib.stride_tricks.sliding_window_view(sound, FRAME)[::HOP]
    magnitudes = np.abs(np.fft.rfft(frames * hann, FFT))
    return np.log(magnitudes @ triangles + 1e-6) @ dct
