"""Reads one line of text with a PP-OCR recogniser, by greedy CTC decoding.

The labels are the model's dictionary, one character a line. The model has two more classes: the
blank before them, and a space after them.
"""

import math

import numpy as np
from PIL import Image

HEIGHT, LEAST_WIDTH, MOST_WIDTH = 48, 320, 4800


def prepare(job):
    height, width, _ = job.picture.shape
    width = math.ceil(width * HEIGHT / height)
    if width > MOST_WIDTH:
        job.refuse(f"a line may be {MOST_WIDTH // HEIGHT} times as wide as it is high")
    line = Image.fromarray(job.picture).resize((width, HEIGHT), Image.Resampling.BILINEAR)
    planes = np.asarray(line, np.float32).transpose(2, 0, 1)[::-1] / 127.5 - 1  # BGR, -1 to 1
    return np.pad(planes, [(0, 0), (0, 0), (0, max(LEAST_WIDTH - width, 0))])


def interpret(outputs, job):
    (output,) = outputs.values()
    steps, alphabet = output[0], ["", *job.labels, " "]
    if steps.shape[1] != len(alphabet):
        raise ValueError(f"the model has {steps.shape[1] - 2} characters, not {len(job.labels)}")
    best = steps.argmax(axis=1)
    # A character lasts until the class changes, so a doubled letter has a blank inside.
    begins = (best != 0) & (np.diff(best, prepend=0) != 0)
    if not begins.any():
        return []
    # A line of the dictionary that holds only a space is read as no label.
    text = "".join(alphabet[index] or " " for index in best[begins])
    return [{"label": text, "score": steps.max(axis=1)[begins].mean()}]
