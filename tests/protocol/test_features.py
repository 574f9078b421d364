import json
import subprocess
from dataclasses import dataclass
from typing import Literal

from modeldrop.protocol import features
from modeldrop.protocol.recipe import Recipe, read_recipe, with_requirements
from rigs import released


def test_original_features_are_those_of_release_0_1_0_itself():
    source = f"exec(open({features.__file__!r}).read())\n" + (
        "import json; from modeldrop.protocol.recipe import Recipe\n"
        "print(json.dumps(list(offered(Recipe))))"
    )
    theirs = json.loads(subprocess.check_output([released.python(), "-I", "-c", source]))
    assert set(theirs) == features.ORIGINAL <= set(features.offered(Recipe))


def test_keys_and_values_are_found_without_being_listed():
    @dataclass
    class Inner:
        mode: Literal["a", "b"] | None = None

    @dataclass
    class Outer:
        inner: Inner | None = None

    assert list(features.offered(Outer)) == ["inner", "inner.mode", "inner.mode=a", "inner.mode=b"]
    used = features.used({"inner": {"mode": "B"}}, Outer(Inner("b")))
    assert list(used) == ["inner", "inner.mode", "inner.mode=b"]


def test_recipe_that_uses_nothing_new_requires_nothing():
    document = {"task": "detection", "output": "y", "detection": {"head": "YOLOv8", "iou": 0.5}}
    assert with_requirements(document) == document
    assert read_recipe({"requires": ["detection.head=yolov8"]}).requires
