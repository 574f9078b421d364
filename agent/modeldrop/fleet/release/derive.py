"""The whole way from a model and an operator's options to a recipe that is known to fit it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from modeldrop.compiler.report import Report
from modeldrop.fleet.release.draft import Draft
from modeldrop.fleet.release.evidence import settle
from modeldrop.fleet.release.exporters import read_facts
from modeldrop.fleet.release.exporters.base import Facts
from modeldrop.fleet.release.recipe import finish, prepare
from modeldrop.fleet.release.trial import described_trial, run_trial
from modeldrop.protocol import features
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.runtimes.base import Source


def derive(
    report: Report,
    folder: Path | None,
    source: Source | None,
    samples: Sequence[Path],
    **options: Any,
) -> Draft:
    """`folder` has the exporter's configs, and `source` is a variant that can run here, if any.
    `options` are those of `prepare`."""

    def attempt(facts: Facts | None) -> Draft:
        draft = prepare(report.path, facts=facts, output_names=outputs, **options)
        document = dict(draft.recipe)
        if "picture" in document and not draft.has_scaling and _takes_real_numbers(report):
            # The head may yet imply the scaling, and made-up inputs do not depend on it.
            document["picture"] = document["picture"] | {"mean": 0, "std": 255}
        pictures = samples if document == draft.recipe else ()
        declared = {key: document[key] for key in ("inputs", "outputs") if document.get(key)}
        settle(
            draft,
            report,
            described_trial(report, document),
            lambda: (
                run_trial(replace(source, declared=declared), document, pictures)
                if source
                else None
            ),
        )
        _require_for_inputs(draft, report)
        return finish(draft)

    signatures = report.description.signatures if report.description else ()
    outputs = [spec.name for signature in signatures[:1] for spec in signature.outputs]
    notes: list[str] = []
    facts = read_facts(report, folder, notes)
    try:
        draft = attempt(facts)
    except Rejected as error:
        if facts is None or error.code != Code.BAD_RECIPE:
            raise
        # What an export says of itself must not stop a push that works without it.
        try:
            draft = attempt(None)
        except Rejected:
            raise error from None
        notes.append(f"the model is read without {facts.origin}, since with it {error}")
    draft.notes[:0] = notes
    return draft


def _require_for_inputs(draft: Draft, report: Report) -> None:
    signatures = report.description.signatures if report.description else ()
    named = [each for each in signatures if each.name == draft.get("signature")]
    for signature in (named or signatures)[:1]:
        is_filled = draft.recipe.keys() & {"code", "state", "constants"}
        if draft.get("sound") and len(signature.inputs) > 1 and not is_filled:
            draft.require(features.RATE_INPUT)
        if layout := draft.get("picture.layout"):
            shapes = (spec.shape for spec in signature.inputs if len(spec.shape) > 2)
            if any(shape[-3 if layout.lower() == "nchw" else -1] == -1 for shape in shapes):
                draft.require(features.OPEN_CHANNELS)


def _takes_real_numbers(report: Report) -> bool:
    inputs = report.description.signatures[0].inputs if report.description else ()
    return any(
        spec.datatype.startswith("FP") or (spec.scale and spec.datatype != "UINT8")
        for spec in inputs
    )
