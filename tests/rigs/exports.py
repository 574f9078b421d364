"""Models as their exporters leave them, and what `push` and a worker make of them."""

import json
import tempfile
from pathlib import Path

import numpy as np
import onnx

from modeldrop.fleet.release.build import ReleaseInputs, read_inputs
from modeldrop.worker.handler import RequestHandler
from modeldrop.worker.ipc import Failure, Kind
from rigs.variants import onnx_model
from rigs.worker import encode, load_of


def answering(path, outputs, shape=(1, 3, 64, 64), metadata=None, inputs=None):
    """An ONNX model that gives `outputs` for any picture: a stand-in for a trained head."""
    arrays = {name: np.asarray(value) for name, value in outputs.items()}
    arrays = {n: a.astype(np.float32) if a.dtype.kind == "f" else a for n, a in arrays.items()}
    onnx_model(
        path,
        [("Identity", [f"{name}-value"], [name]) for name in arrays],
        inputs or {"x": list(shape)},
        {name: (list(array.shape), array.dtype) for name, array in arrays.items()},
        {f"{name}-value": array for name, array in arrays.items()},
    )
    model = onnx.load(path)
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


class Release:
    """The recipe that `push` derives, served by a worker's handler in this process.

    `recipe` is a file or its text, and `labels` a file or a list.
    """

    def __init__(self, model, recipe=None, labels=None, **options):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            if isinstance(recipe, str):
                (folder / "r.toml").write_text(recipe)
                recipe = folder / "r.toml"
            if isinstance(labels, list):
                (folder / "l.txt").write_text("\n".join(labels))
                labels = folder / "l.txt"
            inputs = ReleaseInputs([Path(model)], recipe=recipe, labels=labels, **options)
            (report,), self.draft = read_inputs(inputs, folder)
            (folder / "labels").write_text(json.dumps(self.draft.labels))
            load = load_of(report.path, self.draft.recipe, folder / "labels", report.runtime)
            self._handler = RequestHandler(load)
        self.recipe = self.draft.recipe
        self.said = "\n".join([*self.draft.choices(), *self.draft.notes])

    def result(self, job):
        meta, body = self._handler.answer(Kind.JOB, ("job", 0.0), encode(job))
        assert not isinstance(meta, Failure), meta
        return json.loads(body)

    def predictions(self, job):
        return self.result(job)["predictions"]


def summary(predictions):
    """The label, score and box of each, to three places."""
    return [
        (each["label"], *(round(v, 3) for v in (each["score"], *each.get("box", {}).values())))
        for each in predictions
    ]
