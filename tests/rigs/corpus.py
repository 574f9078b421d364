"""Public models and inputs, read in place from a folder beside the checkout."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CORPUS = Path(os.environ.get("CORPUS_DIR", ROOT.parent / "shared" / "corpus"))


def require_corpus():
    if not CORPUS.is_dir():
        reason = f"the corpus is not at {CORPUS} (set CORPUS_DIR)"
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)
    return CORPUS
