"""The config.json and preprocessor_config.json of transformers, and the pooling of
sentence-transformers."""

from collections.abc import Mapping
from typing import Any

from modeldrop.compiler.sources import CONFIG, DENSE, POOLING, PREPROCESSOR
from modeldrop.fleet.release.exporters.base import Export, Facts, scaling
from modeldrop.fleet.release.labels import labels_in
from modeldrop.worker.tasks.embedding import attention_mask

_TASKS = {
    "ForImageClassification": "classification",
    "ForImageClassificationWithTeacher": "classification",
    "ForSequenceClassification": "classification",
    "ForObjectDetection": "detection",
    "ForSemanticSegmentation": "segmentation",
}
_HEADS = {
    **dict.fromkeys(("detr", "yolos", "table-transformer"), "detr"),
    **dict.fromkeys(
        ("rt_detr", "rt_detr_v2", "d_fine", "conditional_detr", "deformable_detr"), "rtdetr"
    ),
}
_POOLINGS = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max", "lasttoken": "last"}
# Pillow's numbers.
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
# Steps of a few processors that a recipe cannot express.
_UNKNOWN_STEPS = ("keep_aspect_ratio", "rescale_offset", "include_top", "do_thumbnail", "pad_size")
# ConvNeXt's processor, which ResNet shares, crops only below this size.
_UNCROPPED_FROM = 384


def read(export: Export) -> Facts | None:
    config = export.config(CONFIG)
    if "model_type" not in config:
        return None
    recipe = _task(export, config)
    named = config.get("id2label") and recipe.get("task") not in (None, "embedding")
    processor = export.config(PREPROCESSOR)
    if steps := [step for step in _UNKNOWN_STEPS if processor.get(step)]:
        export.notes.append(f"{PREPROCESSOR} has {steps[0]}, so it is not used: set [picture]")
    elif processor.keys() & {"size", "image_mean"}:
        recipe["picture"] = _resizing(processor, config["model_type"]) | _pixels(processor)
    elif processor.get("sampling_rate") and processor.get("do_normalize"):
        export.notes.append(
            f"{PREPROCESSOR} normalises each sound, and [sound] does not: do that in [code]"
        )
    return Facts("Hugging Face's configs", recipe, labels_in(config["id2label"]) if named else None)


def _task(export: Export, config: Mapping[str, Any]) -> dict[str, Any]:
    architecture = str((config.get("architectures") or [""])[0])
    task = next((task for end, task in _TASKS.items() if architecture.endswith(end)), None)
    outputs = [spec.name for spec in export.signature.outputs]
    if "sentence_embedding" in outputs:
        return {"task": "embedding", "output": "sentence_embedding"}
    tokens = [name for name in outputs if name in ("last_hidden_state", "token_embeddings")]
    if tokens and "logits" not in outputs:
        # A text encoder. Whatever its config says, the export left its head out.
        is_encoder = attention_mask(export.signature) and not config.get("is_encoder_decoder")
        if is_encoder and export.config(DENSE):
            export.notes.append(
                f"the export lacks the layer in {DENSE}, so it gives its tokens' vectors and no "
                "embedding: export the whole model, with the output sentence_embedding"
            )
            return {}
        return {"task": "embedding", "output": tokens[0], **_pooling(export)} if is_encoder else {}
    if task is None or config.get("problem_type") == "regression":
        return {}
    if task == "detection":
        head = _HEADS.get(config["model_type"])
        return {"task": task, "detection": {"head": head} if head else {}}
    recipe = {"task": task} | (
        {"output": "logits"} if "logits" in outputs and len(outputs) > 1 else {}
    )
    if task == "classification":
        independent = config.get("problem_type") == "multi_label_classification"
        recipe["activation"] = "sigmoid" if independent else "softmax"
    return recipe


def _pooling(export: Export) -> dict[str, str]:
    config = export.config(POOLING)
    modes = [key.removeprefix("pooling_mode_") for key, on in config.items() if on is True]
    modes = [mode for mode in modes if mode != "include_prompt"]
    if isinstance(mode := config.get("pooling_mode"), str):
        modes = [mode]
    if len(modes) > 1:
        raise ValueError(f"{POOLING} joins several poolings")
    return {"pooling": _POOLINGS.get(modes[0], modes[0])} if modes else {}


def _resizing(processor: Mapping[str, Any], model_type: str) -> dict[str, Any]:
    size = processor.get("size")
    if size is None:
        return {}
    crop = processor.get("crop_size") if processor.get("do_center_crop") else None
    if isinstance(size, int):
        # Old configs give one number, whose meaning depends on the processor.
        keeps_shape = crop or processor.keys() & {"crop_pct", "max_size"}
        if keeps_shape and model_type not in ("beit", "deit"):
            size = {"shortest_edge": size, "longest_edge": processor.get("max_size")}
        else:
            size = {"width": size, "height": size}
    edge = size.get("shortest_edge")
    width, height = (edge, edge) if edge else (size["width"], size["height"])
    picture = {"resize": "crop" if edge else "stretch", "width": width, "height": height}
    if share := processor.get("crop_pct") or (model_type == "levit" and 0.875):
        uncropped = not crop and width >= _UNCROPPED_FROM
        return picture | ({"resize": "stretch"} if uncropped else {"crop_fraction": share})
    if crop:
        crop = {"width": crop, "height": crop} if isinstance(crop, int) else crop
        return picture | crop | {"crop_fraction": round(crop["width"] / width, 6)}
    if edge:
        return picture | {"resize": "cover", "max_side": size.get("longest_edge") or 2 * edge}
    return picture


def _pixels(processor: Mapping[str, Any]) -> dict[str, Any]:
    scale = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    mean, std = processor.get("image_mean"), processor.get("image_std")
    if not (mean and std and processor.get("do_normalize", True)):
        mean, std = [0], [1]
    mean, std = ([v] if isinstance(v, int | float) else v for v in (mean, std))
    picture = scaling(mean, std, scale) | {"filter": _FILTERS[processor.get("resample", 2)]}
    flipped = processor.get("do_flip_channel_order") or processor.get("do_flip_channels")
    return picture | {"channels": "bgr"} if flipped else picture
