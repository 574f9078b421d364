"""Exports models with their makers' tools, and compares modeldrop's answers with their own.

Each module in `EXPORTERS` has `compare(folder)`, which exports into `folder` what is not there yet
and yields a `Verdict` for each model. It runs in an environment that has the makers' packages.
"""

EXPORTERS = (
    "ultralytics_yolo",
    "timm_models",
    "transformers_models",
    "sentence_embeddings",
    "birdnet",
    "pp_ocr",
)
