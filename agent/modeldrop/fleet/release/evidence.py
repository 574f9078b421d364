"""Settles what neither the operator nor the export has said, from the model's own outputs.

A reading is taken only where it is the one that is left. Otherwise the candidates are listed, with
the key that chooses among them.
"""

import contextlib
from collections.abc import Callable

import numpy as np

from modeldrop.compiler.report import Report
from modeldrop.fleet.release.draft import GRAPH, Draft
from modeldrop.fleet.release.trial import Trial
from modeldrop.protocol import features
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.recipe import Recipe, read_recipe
from modeldrop.runtimes.base import Array
from modeldrop.worker import tasks
from modeldrop.worker.decode.image import Placement
from modeldrop.worker.segments import FrameClassification, make_sound_task
from modeldrop.worker.tasks.base import LabelCountError, Task, misfit
from modeldrop.worker.tasks.classification import Classification, within_0_and_1
from modeldrop.worker.tasks.detection import Detection
from modeldrop.worker.tasks.embedding import Embedding, attention_mask
from modeldrop.worker.tasks.heads import HEADS, default_head
from modeldrop.worker.tasks.heads.base import Head, are_scores, real
from modeldrop.worker.tasks.heads.boxes import Boxes
from modeldrop.worker.tensors import described

_SHAPES, _VALUES = "the outputs' shapes", "the outputs' shapes and values"
# Training with a softmax leaves logits around 0. Training each class on its own pushes those of the
# many absent classes far down.
_INDEPENDENT_BELOW = -3.0
_MAX_SPARE_LABELS = 3
_BACKGROUNDS = ("background", "unlabeled", "unlabelled", "dummy", "void", "none", "bg")


def asks_for_a_task(draft: Draft) -> bool:
    if "code" in draft.recipe:
        return "task" in draft.recipe  # Otherwise the code may be what reads the outputs.
    return bool(draft.labels or draft.recipe.keys() & {"task", "detection"})


def settle(
    draft: Draft, report: Report, sketch: Trial | None, run: Callable[[], Trial | None]
) -> None:
    """`sketch` has the shapes alone. `run` gives values too, and is called if they matter."""
    trial = sketch
    if asks_for_a_task(draft):
        if not (sketch and _shapes_suffice(draft, sketch)):
            trial = run()
        if trial:
            with np.errstate(all="ignore"):
                _settle_task(draft, report, trial)
        else:
            draft.notes.append("the model was not tried here, so its recipe is unchecked")
    if trial and trial.geometry and draft.origins:
        is_bytes = trial.signature.inputs[0].datatype == "UINT8"
        if (draft.has_scaling or is_bytes) and "picture.resize" not in draft.origins:
            resize = "crop" if draft.get("picture.crop_fraction") else "stretch"
            draft.set("picture.resize", resize, "the default", implicit=True)
        if is_bytes and not draft.has_scaling:
            draft.set("picture.mean", 0, "the input's type, UINT8", implicit=True)
            draft.set("picture.std", 1, "the input's type, UINT8", implicit=True)
            if trial.signature.inputs[0].scale:
                # These are the real values that unchanged pixels stand for.
                spec = trial.signature.inputs[0]
                draft.implicit["picture.mean"] = spec.zero_point
                draft.implicit["picture.std"] = 1 / (spec.scale or 1)


def _shapes_suffice(draft: Draft, sketch: Trial) -> bool:
    name = draft.get("task")
    if name is None:
        with contextlib.suppress(Rejected):
            name = tasks.evident_task(
                _recipe(draft), draft.labels, sketch.signature, sketch.outputs
            )
    if name == "classification":
        shown = draft.origins.get("activation") == GRAPH
        return draft.get("activation") in (("none",) if shown else ("softmax", "sigmoid"))
    return name in ("embedding", "reconstruction", "segmentation")


def _recipe(draft: Draft) -> Recipe:
    return read_recipe(draft.recipe)


def _settle_task(draft: Draft, report: Report, trial: Trial) -> None:
    if not draft.get("sound") and not draft.get("detection.head") and _may_detect(draft, trial):
        _choose_head(draft, trial)
    task = _fit(draft, trial)
    if "task" not in draft.origins:
        name = next(name for name, kind in tasks.TASKS.items() if isinstance(task, kind))
        draft.set("task", name, _SHAPES, implicit=True)
    if isinstance(task, FrameClassification) and len(task.by_frame(trial.outputs)) > 1:
        draft.require(features.FRAMES)
    if isinstance(task, Classification):
        _choose_activation(draft, report, trial, task)
    elif isinstance(task, Embedding):
        _choose_pooling(draft, trial, task)
    elif trial.runs and draft.implicit.get("task", draft.get("task")) in ("detection", "keypoints"):
        if isinstance(task, Detection):
            _follow_head(draft, trial, task.head)
        _check_answers(task, trial)


def _may_detect(draft: Draft, trial: Trial) -> bool:
    try:
        name = draft.get("task") or tasks.evident_task(
            _recipe(draft), draft.labels, trial.signature, trial.outputs
        )
    except Rejected:
        # A grid of probabilities is as likely to be a segmentation as FOMO's.
        if set(_plausible_heads(draft, trial)) <= {"fomo"}:
            raise
        draft.set("task", "detection", _VALUES)
        return True
    return bool(name == "detection")


def _unfitted(draft: Draft, trial: Trial) -> Task:
    return Detection(_recipe(draft), draft.labels, trial.signature, trial.geometry)


def _plausible_heads(draft: Draft, trial: Trial) -> dict[str, Head]:
    task, heads = _unfitted(draft, trial), dict[str, Head]()
    for name, kind in HEADS.items():
        with contextlib.suppress(Rejected):
            head = kind(task, trial.outputs)
            if all(map(head.is_plausible, trial.runs)):
                heads[name] = head
    # A head that shows no count of classes fits any labels.
    fitting = {name: h for name, h in heads.items() if h.classes in (None, task.class_count)}
    return fitting if task.class_count and fitting else heads


def _choose_head(draft: Draft, trial: Trial) -> None:
    heads = _plausible_heads(draft, trial)
    if len(heads) != 1:
        gives = ", ".join(map(described, trial.signature.outputs))
        if heads:
            raise misfit(
                f"{gives} can be read as {' or as '.join(heads)}: set detection.head in a --recipe"
            )
        raise misfit(
            f"no detector head fits the shapes and values of {gives}. If it is one of "
            f"{', '.join(HEADS)}, set detection.head in a --recipe, with `output` if only one "
            'counts and activation = "sigmoid" if its scores are logits. '
            "Otherwise read its outputs in [code]"
        )
    (name,) = heads
    default = None
    with contextlib.suppress(Rejected):
        default = default_head(_unfitted(draft, trial), trial.outputs)
    draft.set("detection.head", name, _VALUES, implicit=name == default)
    head = heads[name]
    if isinstance(head, Boxes) and "detection.box_order" not in draft.origins:
        _choose_box_order(draft, trial, head)


def _choose_box_order(draft: Draft, trial: Trial, head: Boxes) -> None:
    """No value shows it, but each exporter has its own names for the outputs."""
    names = {spec.name for spec in trial.signature.outputs}
    if head.boxes.name == "detected_boxes" or names == {"boxes", "labels", "scores"}:
        draft.set("detection.box_order", "xyxy", "the outputs' names")
    else:
        raise misfit(
            f"output {described(head.boxes)} may begin with x or with y: in a --recipe, set "
            'detection.box_order to "xyxy" or, as TensorFlow has it, "yxyx"'
        )


def _follow_head(draft: Draft, trial: Trial, head: Head) -> None:
    """Only one family of models has such a head, and its tools prepare pictures in one way."""
    if trial.geometry and not draft.recipe.keys() & {"raw", "code"}:
        picture, spec = dict(head.picture), trial.signature.inputs[0]
        if trial.geometry.channels == 1:
            picture.pop("channels", None)
        if spec.datatype.endswith("INT8") and not spec.scale:
            picture = {key: value for key, value in picture.items() if key not in ("mean", "std")}
        if "mean" in picture or draft.has_scaling or spec.datatype == "UINT8":
            name = draft.get("detection.head") or draft.implicit.get("detection.head")
            draft.offer({"picture": picture}, f"the custom of {name} models")
            if name in ("yolov5", "yolov8", "yolov8-rows"):
                _advise_on_raw_yolo(draft)


def _advise_on_raw_yolo(draft: Draft) -> None:
    """Several families share these heads, and 0.1.0 stretched their pictures, so nothing is set."""
    if not (draft.get("picture.resize") or draft.get("picture.crop_fraction")):
        draft.notes.append(
            "pictures will be stretched, and most YOLOs are trained on a letterbox, so objects in "
            'wide or tall ones may be missed: set picture.resize to "letterbox" in a --recipe, '
            'or to "stretch" if that is meant'
        )
    if draft.has_scaling and not draft.scales_by(0, 255):
        draft.notes.append("most YOLOs take pixels of 0..1, which is --mean 0 --std 255")


def _fit(draft: Draft, trial: Trial) -> Task:
    def make() -> Task:
        recipe, signature = _recipe(draft), trial.signature
        if recipe.sound:
            task = make_sound_task(recipe, draft.labels, signature, trial.outputs)
        else:
            task = tasks.make_task(recipe, draft.labels, signature, trial.geometry, trial.outputs)
        assert task
        return task

    try:
        return make()
    except LabelCountError as error:
        if not draft.labels_numbered or draft.get("label_offset"):
            raise
        _drop_spare_labels(draft, error.classes)
    return make()


def _drop_spare_labels(draft: Draft, classes: int) -> None:
    """A numbered file says which class each label names, so it is never told to shift."""
    labels = draft.labels or []
    first = next(index for index, name in enumerate(labels) if name)
    mismatch = (
        f"the labels are numbered {first} to {len(labels) - 1}, and the model's classes "
        f"0 to {classes - 1}"
    )
    if not 0 < len(labels) - classes <= _MAX_SPARE_LABELS:
        raise misfit(f"{mismatch}: check that they are this model's, and that none is missing")
    if first or str(labels[0]).lower().strip("_ ") in _BACKGROUNDS:
        raise misfit(
            f"{mismatch}: give each label the number of its class in this model, from 0, and leave "
            "out any that the model lacks"
        )
    draft.notes.append(f"{mismatch}, so {', '.join(filter(None, labels[classes:]))} is never given")
    draft.labels = labels[:classes]


def _check_answers(task: Task, trial: Trial) -> None:
    """A device would fail every such job."""
    try:
        for outputs in trial.runs:
            task.read({}, outputs, Placement())
    except Rejected as error:
        raise Rejected(Code.BAD_RECIPE, error.message) from None


def _choose_activation(draft: Draft, report: Report, trial: Trial, task: Classification) -> None:
    spec = task.output()
    runs = [real(outputs[spec.name], spec) for outputs in trial.runs if outputs[spec.name].size]
    given, origin = draft.get("activation"), draft.origins.get("activation")
    if given == "none" and not all(map(are_scores, runs)):
        extreme = max((value for run in runs for value in (run.min(), run.max())), key=abs)
        found = f"output {described(spec)} gives {extreme:.4g}, which is no probability"
        advice = 'set activation to "softmax" or "sigmoid"'
        if not draft.is_the_users("activation"):
            raise misfit(f'{found}: {advice} or, to get the values as they are, to "none"')
        draft.notes.append(f"{found}. Scores will be the model's own values, unless you {advice}")
    if given and (origin != GRAPH or given == "none"):
        return
    if not (given or runs):
        draft.notes.append("activation: softmax for a job whose outputs are outside 0..1")
        return
    bounded, ends_in = all(map(within_0_and_1, runs)), report.output_kinds.get(spec.name)
    if not given and bounded and ends_in != "logits":
        origin = GRAPH if ends_in else "the outputs' values, which are within 0..1"
        draft.set("activation", "none", origin, implicit=True)
        return
    origin = GRAPH if given or ends_in == "logits" else "the outputs' values, which are logits"
    # A device goes by the run that it makes as it loads the model, which is the first one here.
    implicit = not (given or within_0_and_1(runs[0]))
    independent = bool(runs) and all(map(_look_independent, runs))
    if runs and runs[0].size == 1:
        draft.set("activation", given or "sigmoid", origin, implicit=implicit)
    elif independent and draft.get("sound"):
        draft.set(
            "activation", "sigmoid", "the logits, which are far below 0, as independent ones are"
        )
    else:
        # A picture model that was trained on independent logits, as many of timm's were, still gets
        # a softmax from its own pipeline.
        draft.set("activation", "softmax", origin, implicit=implicit)
        if independent or draft.get("sound"):
            draft.notes.append('if several classes can be true at once, set activation = "sigmoid"')


def _look_independent(logits: Array) -> bool:
    total = np.exp(logits.astype(np.float64)).sum(axis=-1) if logits.ndim else 0
    are_log_probabilities = np.abs(total - 1).max() < 0.05
    return bool(np.median(logits) < _INDEPENDENT_BELOW and not are_log_probabilities)


def _choose_pooling(draft: Draft, trial: Trial, task: Embedding) -> None:
    spec = task.output()
    if "pooling" in draft.origins or len(spec.shape) != 3 or spec.shape[1] == 1:
        return
    if attention_mask(trial.signature):
        draft.set("pooling", "mean", "the attention mask, as sentence-transformers does by default")
    elif spec.shape[1] == -1:
        raise misfit(
            f"output {described(spec)} has a vector for each of any number of tokens: set pooling "
            'to "mean", "cls", "max" or "last", or to "none" to get them all'
        )
    else:
        draft.set("pooling", "none", "the default", implicit=True)
