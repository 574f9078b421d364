"""Folders, configs and metadata, in the forms that their makers' tools write."""

import asyncio
import json
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

from modeldrop.compiler import sources
from modeldrop.compiler.inspection import inspect
from modeldrop.fleet.release.build import ReleaseInputs, pack
from modeldrop.fleet.release.exporters import read_facts
from modeldrop.fleet.release.recipe import prepare
from modeldrop.protocol.errors import Rejected
from rigs import models, variants
from rigs.exports import Release, answering, summary
from rigs.fleet import COMMAND
from rigs.pictures import quadrants, saved

PICTURE = saved(quadrants(), "PNG")
LOGITS = {"logits": np.log([[2.0, 7.0, 1.0]])}
CLASSIFIER = {
    "model_type": "vit",
    "architectures": ["ViTForImageClassification"],
    "id2label": {"0": "cat", "1": "dog", "2": "fox"},
}
HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
OPEN = ("batch", "channels", "height", "width")


def exported(folder, config, processor=None, outputs=LOGITS, **options):
    (folder / "onnx").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    if processor:
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return answering(folder / "onnx/model.onnx", outputs, **options)


def facts(model):
    file, folder = sources.locate(model)
    return read_facts(inspect(file), folder, [])


def test_hugging_face_folder_needs_no_option_and_its_recipe_can_be_edited(tmp_path):
    processor = HALF | {"size": {"shortest_edge": 8}, "crop_pct": 0.875, "resample": 3}
    exported(tmp_path / "pets.v2", CLASSIFIER, processor, shape=OPEN)
    release = Release(tmp_path / "pets.v2")
    assert summary(release.predictions(PICTURE))[0] == ("dog", 0.7)
    assert "resize: crop, crop_fraction 0.875, width 8, height 8, filter bicubic" in release.said
    assert sources.default_name(tmp_path / "pets.v2") == "pets.v2"

    command = [*COMMAND, "inspect", tmp_path / "pets.v2", "--recipe"]
    text = subprocess.check_output(command, text=True)
    assert tomllib.loads(text)["labels"] == ["cat", "dog", "fox"]
    assert "# from Hugging Face's configs" in text
    bare = Release(answering(tmp_path / "bare.onnx", LOGITS, OPEN), text)
    assert (bare.recipe, bare.draft.labels) == (release.recipe, release.draft.labels)


@pytest.mark.parametrize(
    ("processor", "picture"),
    [
        ({"size": 224}, {"resize": "stretch", "width": 224, "mean": [127.5] * 3}),
        ({"size": 384, "crop_pct": 0.875}, {"resize": "stretch", "width": 384}),
        (
            {"size": {"shortest_edge": 256}, "do_center_crop": True, "crop_size": 224},
            {"resize": "crop", "width": 224, "crop_fraction": 0.875},
        ),
        ({"size": 800, "max_size": 1333}, {"resize": "cover", "width": 800, "max_side": 1333}),
        ({"size": 64, "do_normalize": False}, {"mean": [0], "std": [255]}),
        ({"size": 64, "do_rescale": False}, {"mean": [0.5] * 3}),
    ],
)
def test_each_kind_of_processor_gives_its_steps(tmp_path, processor, picture):
    model = exported(tmp_path, CLASSIFIER, HALF | processor, shape=OPEN)
    assert picture.items() <= facts(model).recipe["picture"].items()


def test_detr_with_a_pixel_mask_and_a_fixed_size_takes_pictures(tmp_path):
    config = CLASSIFIER | {"model_type": "detr", "architectures": ["DetrForObjectDetection"]}
    outputs = {"logits": np.log([[[1.0, 90, 4, 5]]]), "pred_boxes": [[[0.5, 0.5, 0.5, 0.2]]]}
    inputs = {"pixel_values": [1, 3, 32, 32], "pixel_mask": ([1, 32, 32], "int64")}
    processor = HALF | {"size": {"shortest_edge": 800, "longest_edge": 1333}}
    model = exported(tmp_path, config, processor, outputs, inputs=inputs)
    assert summary(Release(model).predictions(PICTURE)) == [("dog", 0.9, 0.25, 0.4, 0.75, 0.6)]


def test_sentence_transformers_pooling_is_followed(tmp_path):
    inputs = {"attention_mask": (["batch", "tokens"], "int64")}
    outputs = {"last_hidden_state": np.ones((1, 2, 4))}
    model = exported(tmp_path, {"model_type": "bert"}, None, outputs, inputs=inputs)
    (tmp_path / "1_Pooling").mkdir()
    pooling = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(pooling))
    assert facts(model).recipe["pooling"] == "cls"
    # Pooled tokens are not the embedding of a model that has a layer after its pooling.
    (tmp_path / "2_Dense").mkdir()
    (tmp_path / "2_Dense/config.json").write_text('{"in_features": 4, "out_features": 2}')
    release = Release(model)
    assert (release.recipe, "lacks the layer in 2_Dense" in release.said) == ({}, True)


def test_normalisation_of_sound_is_not_left_out_in_silence(tmp_path):
    processor = {"sampling_rate": 16000, "do_normalize": True}
    model = exported(tmp_path, {"model_type": "wav2vec2"}, processor, shape=(1, 800))
    assert "normalises each sound" in Release(model, "sound.rate = 16000").said


def test_pooled_embedding_is_checked_on_made_up_inputs(tmp_path):
    inputs = {"attention_mask": (["batch", "tokens"], "int64")}
    model = answering(tmp_path / "m.onnx", {"y": [[[1.0, 2, 3]]]}, inputs=inputs)
    (tmp_path / "r.toml").write_text('task = "embedding"\npooling = "mean"')
    contents = ReleaseInputs([model], recipe=tmp_path / "r.toml")
    built = asyncio.run(pack(contents, "m", [], tmp_path, lambda notice: None))
    assert [bool(sample.reference) for sample in built.release.samples] == [True] * 3


def test_options_outrank_the_recipe_which_outranks_the_export(tmp_path):
    pretrained = {"input_size": [3, 64, 64], "crop_pct": 0.95, "interpolation": "bicubic"}
    config = {"num_classes": 3, "pretrained_cfg": pretrained | {"mean": [0.5], "std": [0.25]}}
    model = exported(tmp_path, config)
    own = {"mean": [127.5], "std": [63.75], "resize": "crop", "crop_fraction": 0.95}
    assert Release(model).recipe["picture"] == own | {"filter": "bicubic"}
    release = Release(model, '[picture]\nresize = "stretch"\nmean = 1\nstd = 2', std=[3])
    assert release.said.splitlines()[2:] == [
        "resize: stretch (from the recipe); filter bicubic (from timm's pretrained_cfg)",
        "scaling: mean 1 (from the recipe); std 3 (from the options)",
        "the given scaling differs from timm's pretrained_cfg: mean 127.5, std 63.75. "
        "Unless the model was trained with it, answers will be wrong",
    ]


def test_config_of_another_model_does_not_stop_a_push(tmp_path):
    model = exported(tmp_path, CLASSIFIER | {"id2label": {"0": "a", "1": "b"}}, HALF | {"size": 64})
    release = Release(model)
    assert (release.recipe, "without Hugging Face's configs" in release.said) == ({}, True)
    (tmp_path / "config.json").write_text('{"model_type": "vit", "id2')
    assert "metadata is damaged" in Release(model).said


def test_folder_with_several_models_lists_them_and_lends_none_its_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CLASSIFIER))
    first, _ = (answering(tmp_path / name, LOGITS) for name in ("a.onnx", "b.onnx"))
    with pytest.raises(Rejected, match=r"several models.*a\.onnx, b\.onnx"):
        sources.locate(tmp_path)
    assert facts(first) is None


@pytest.mark.parametrize(
    ("task", "shape", "more", "detection"),
    [
        ("detect", (1, 300, 6), {}, {"head": "end2end"}),
        ("detect", (1, 300, 6), {"head": "RTDETRDecoder"}, {"head": "rtdetr"}),
        ("pose", (1, 9, 84), {"kpt_shape": "[2, 2]"}, {"head": "yolo-pose", "keypoints": [2, 2]}),
        ("obb", (1, 6, 84), {}, {"head": "yolo-obb"}),
    ],
)
def test_ultralytics_onnx_says_its_head_and_size(tmp_path, task, shape, more, detection):
    metadata = {"task": task, "names": '{0: "Joe\'s"}', "imgsz": "[32, 64]"} | more
    said = facts(answering(tmp_path / "m.onnx", {"y": np.zeros(shape)}, (1, 3, "h", "w"), metadata))
    assert (said.recipe["detection"], said.labels) == (detection, ["Joe's"])
    assert (said.recipe["picture"]["width"], said.recipe["picture"]["height"]) == (64, 32)


def test_english_is_chosen_among_a_tflite_files_labels(tmp_path):
    model = models.fixed(tmp_path / "m", [1, 4, 4, 3], {"y": [[0.1, 0.9]]}, "float32")
    by_locale = {"": "/m/01\n/m/02", "de": "Katze\nHund", "en-GB": "cat\ndog"}
    models.add_metadata(model, by_locale, [0.0], [255.0])
    assert prepare(model).labels == ["cat", "dog"]


def test_external_weights_are_packed_even_from_the_hubs_cache_of_links(tmp_path):
    whole = variants.onnx_classifier(tmp_path / "whole.onnx")
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    apart = {"save_as_external_data": True, "size_threshold": 0, "location": "m.onnx.data"}
    onnx.save_model(onnx.load(whole), blobs / "m.onnx", **apart)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(blob)
    job = np.random.default_rng(0).random((1, 3, 12, 10), np.float32)
    assert Release(snapshot).result(job)["outputs"] == Release(whole).result(job)["outputs"]

    (snapshot / "m.onnx.data").unlink()
    (snapshot / "m.onnx.data").symlink_to(whole)
    with pytest.raises(Rejected, match="outside its folder"):
        Release(snapshot)


def test_hub_name_fetches_one_model_with_its_configs(tmp_path, monkeypatch):
    """scripts/compare-exporters fetches from the hub itself."""
    hub = pytest.importorskip("huggingface_hub")
    exported(tmp_path, CLASSIFIER)
    files, fetched = ["config.json", "onnx/model.onnx", "onnx/model_q4.onnx", "big.bin"], []

    def download(repo, file, revision):
        fetched.append((repo, revision, file))
        return tmp_path / file

    monkeypatch.setattr(hub, "list_repo_files", lambda repo, revision: files)
    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert sources.locate(Path("hf:org/pets@v2")) == (tmp_path / "onnx/model.onnx", tmp_path)
    assert fetched == [("org/pets", "v2", "onnx/model.onnx"), ("org/pets", "v2", "config.json")]
    with pytest.raises(Rejected, match="has no ONNX"):
        sources.locate(Path("hf:org/pets/other"))
    with pytest.raises(Rejected, match="is not hf:ORG/NAME"):
        sources.locate(Path("hf:pets"))
