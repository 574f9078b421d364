"""Runs a model in a child process before it has a task, to see what its outputs look like."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from modeldrop.compiler.isolation import isolated
from modeldrop.compiler.report import Report
from modeldrop.pool.process import DEFAULT_LIMITS
from modeldrop.protocol.errors import Code, ModeldropError, Rejected
from modeldrop.protocol.recipe import read_recipe
from modeldrop.runtimes import base
from modeldrop.runtimes.base import DTYPES, Signature, Source, Tensors
from modeldrop.worker import tensors
from modeldrop.worker.binding import bound
from modeldrop.worker.decode.image import Geometry, PictureInput, picture_format
from modeldrop.worker.decode.request import Decoder
from modeldrop.worker.pipeline import Pipeline
from modeldrop.worker.runner import Runner

_SEEDS = 3
_MAX_PICTURES = 3
_MAX_PICTURE_BYTES = 64 << 20
_TIMEOUT_S = 600.0
_INPUT_KEYS = ("signature", "picture", "sound", "state", "constants", "inputs", "outputs")


class Trial(NamedTuple):
    signature: Signature
    geometry: Geometry | None
    runs: list[Tensors]
    """The outputs for made-up inputs, and then for the samples that are pictures. The first are
    those that a worker sees as it loads. There are none if the model refused them all."""

    @property
    def outputs(self) -> Tensors:
        return (
            self.runs[0]
            if self.runs
            else {
                spec.name: np.zeros(tensors.smallest(spec.shape), DTYPES[spec.datatype])
                for spec in self.signature.outputs
            }
        )


def described_trial(report: Report, document: Mapping[str, Any]) -> Trial | None:
    """Without a run, for a file that gives every output's shape. Raises if pictures do not fit."""
    if report.description is None or document.keys() & {
        "signature",
        "sound",
        "state",
        "constants",
        "code",
    }:
        return None
    signature = report.description.signatures[0]
    recipe = read_recipe({key: document[key] for key in _INPUT_KEYS if key in document})
    if any(not spec.shape or -1 in spec.shape[1:] for spec in signature.outputs):
        return None
    return Trial(signature, PictureInput(signature, recipe.picture, 0).geometry, [])


def run_trial(source: Source, document: Mapping[str, Any], samples: Sequence[Path]) -> Trial | None:
    """None if the model cannot be loaded here, which whoever loads it next will explain."""
    # A user's code runs only in a confined worker, and with it the model may take anything.
    keys = set(_INPUT_KEYS) - ({"picture", "sound"} if "code" in document else set())
    bare = {key: value for key, value in document.items() if key in keys}
    call = partial(_run, source, bare, [path.absolute() for path in samples])
    try:
        return isolated("trying the model", Code.LOAD_FAILED, _TIMEOUT_S, call)
    except ModeldropError as error:
        if error.code == Code.BAD_RECIPE:
            raise
        return None


def _run(source: Source, document: Mapping[str, Any], samples: Sequence[Path]) -> Trial:
    np.seterr(all="ignore")
    recipe = read_recipe(document)
    runner = Runner(bound(lambda: base.load(source, 1), recipe), DEFAULT_LIMITS)
    signatures = runner.description.signatures
    signature = next((each for each in signatures if each.name == recipe.signature), signatures[0])
    stateful = runner.description.stateful
    decoder = Decoder({signature.name: signature}, recipe, DEFAULT_LIMITS, stateful=stateful)
    pipeline = Pipeline(runner, decoder, recipe, None, None, DEFAULT_LIMITS)
    jobs = [pipeline.seeded(seed).inputs for seed in range(_SEEDS)]
    for path in samples:
        with contextlib.suppress(OSError, Rejected), path.open("rb") as file:
            data = file.read(_MAX_PICTURE_BYTES)
            if (kind := picture_format(data)) and len(jobs) < _SEEDS + _MAX_PICTURES:
                pixels, spec = decoder.picture.read(data, kind)[0], signature.inputs[0]
                jobs.append({spec.name: tensors.fit(pixels, spec)})
    runs: list[Tensors] = []
    for inputs in jobs:
        with contextlib.suppress(Rejected):
            outputs = runner.run(inputs, decoder.defaults)
            runs.append({name: array.copy() for name, array in outputs.items()})
    return Trial(signature, decoder.picture.geometry, runs)
