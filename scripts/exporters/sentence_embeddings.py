"""MiniLM straight from the hub, by its `hf:` name, against sentence-transformers."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from exporters.common import Verdict, predict

_EXPORT = "hf:Xenova/all-MiniLM-L6-v2"
_SENTENCES = ["The pump is loud.", "A fox crossed the yard at night, and the dog slept on.", "Hi"]


def compare(folder: Path) -> Iterator[Verdict]:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    job = folder / "sentences.npz"
    # One batch, so that the shorter sentences are padded and the attention mask matters.
    np.savez(job, **model.tokenizer(_SENTENCES, padding=True, return_tensors="np"))
    (result,) = predict(_EXPORT, [job])
    apart = float(np.abs(np.array(result["embeddings"]) - model.encode(_SENTENCES)).max())
    yield Verdict(_EXPORT, apart < 1e-4, f"{len(_SENTENCES)} sentences, values within {apart:.1e}")
