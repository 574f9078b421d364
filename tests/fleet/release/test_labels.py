from pathlib import Path

import pytest

from modeldrop.fleet.release.recipe import prepare
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.recipe import read_recipe
from rigs import models

NAMES = ["tench, Tinca", None, "猫", "2 euro"]
FILES = {
    "plain.txt": "tench, Tinca\nn/a\n猫\n2 euro\n",
    "windows.txt": "\ufefftench, Tinca \r\n???\r\n猫\r\n2 euro\r\n\r\n\r\n",
    "gap.txt": "tench, Tinca\r\r猫\r2 euro",
    "spaced.txt": "0  tench, Tinca\n2  猫\n\n3  2 euro\n",
    "colons.txt": "3: '2 euro'\n0: tench, Tinca\n2:猫\n",
    "bare.csv": '0,"tench, Tinca"\n1,\n2,猫\n3,2 euro\n',
    "reversed.csv": '"tench, Tinca",0\n猫,2\n2 euro,3\n',
    "header.txt": 'index,mid,display_name\n0,/m/1,"tench, Tinca"\n2,/m/2,猫\n3,/m/3,2 euro\n',
    "excel.csv": "\ufeffName;ID\r\ntench, Tinca;0\r\n;\r\n猫;2\r\n2 euro;3\r\n;\r\n",
    "column.csv": 'label\n"tench, Tinca"\nn/a\n猫\n2 euro\n',
    "row.csv": '"tench, Tinca",,猫,2 euro\n',
    "pandas.csv": 'sep=,\nindex,name\n0.0,"tench,\nTinca"\n2.0,猫\n3.0,2 euro\n',
    "tabs.tsv": "0\ttench, Tinca\n2\t猫\n3\t2 euro\n",
    "list.json": '["tench, Tinca", null, "猫", "2 euro"]',
    "map.txt": '{"3": "2 euro", "0": "tench, Tinca", "2": "猫"}',
    "inverse.json": '{"2 euro": 3, "tench, Tinca": 0, "猫": 2}',
    "title.csv": 'Exported by: me\n\nindex,name\n0,"tench, Tinca"\n2,猫\n3,2 euro\n',
    "data.yaml": "val: ../val\r\nnames:\r\n  0: tench, Tinca\r\n  3: 2 euro  # new\r\n  2: 猫\r\n",
    "yaml.txt": "nc: 4\nnames: ['tench, Tinca', '', 猫, 2 euro]\n",
    "dashes.txt": "- tench, Tinca\n- n/a\n- 猫\n- 2 euro\n",
    "dict.txt": "{0: 'tench, Tinca',\n 2: '猫', 3: \"2 euro\",}",
    "names.py": "names = ['tench, Tinca', None, '猫', '2 euro']\n",
    "signature.json": '{"classes": {"Label": ["tench, Tinca", "", "猫", "2 euro"]}}',
    "map.pbtxt": 'item { name: "/m/1" id: 1 display_name: "tench, Tinca" }  # a fish\n'
    "item {\n id: 3\n name: '\\347\\214\\253'\n keypoints { id: 0 label: 'ear' }\n}\n"
    "item: { id: 4, name: '2 euro' }",
    "keras.json": '{"0": ["n1", "tench, Tinca"], "2": ["n2", "猫"], "3": ["n3", "2 euro"]}',
}


@pytest.fixture
def prepared(tmp_path):
    model = models.dense(tmp_path / "m", [[1], [2]])

    def prepared(name, content, **flags):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return prepare(model, **{"recipe" if path.suffix == ".toml" else "labels": path}, **flags)

    return prepared


@pytest.mark.parametrize("name", FILES)
def test_label_file_reads_the_same_in_any_form(prepared, name):
    assert prepared(name, FILES[name]).labels == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ["0", "1", "2"],
        ["20 km/h", "30 km/h"],
        ["label", "name"],
        ["<s>", "[PAD]", "{", "-", "</s>"],
        ["Tomato: blight", "train: freight"],
    ],
)
def test_names_that_look_like_something_else_stay_names(prepared, names):
    assert prepared("l.txt", "\n".join(names)).labels == names


def test_yaml_names_stay_text(prepared):
    assert prepared("l.yaml", "names: [no, 007, 1.10]").labels == ["no", "007", "1.10"]


def test_scale_lets_a_model_cards_mean_and_std_be_copied(prepared):
    card = '[picture]\nscale = "1/255"\nmean = 0.485\nstd = 0.229'
    assert prepared("r.toml", card).recipe["picture"]["scale"] == 1 / 255
    assert prepared("r.toml", card).recipe["requires"] == ["picture.scale"]
    with pytest.raises(Rejected, match="drop the scale"):
        prepared("r.toml", card, mean=[127.5], std=[127.5])


def test_task_reads_the_same_in_any_case(prepared):
    assert prepared("r.toml", 'task = "Classification"') == prepared(
        "r.toml", 'task = "classification"'
    )


def test_offset_of_zero_outranks_the_recipes(prepared):
    recipe = 'labels = ["a", "b"]\nlabel_offset = -1'
    assert prepared("r.toml", recipe, label_offset=0).labels == ["a", "b"]


def test_scaling_for_pixels_of_0_to_1_is_refused(prepared):
    with pytest.raises(Rejected, match="multiply by 255"):
        prepared("l.txt", "a\nb", mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])


def test_labels_move_only_by_the_offset_that_was_given(prepared):
    assert prepared("l.txt", "1 a\n2 b").labels == [None, "a", "b"]
    assert prepared("l.txt", "a\nb", label_offset=1).labels == [None, "a", "b"]
    assert prepared("l.txt", "???\na\nb", label_offset=-1).labels == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("l.txt", "\n\n", "from 1 to"),
        ("l.txt", "a\nb\nü".encode("latin-1"), "line 3 of l.txt is not UTF-8"),
        ("l.txt", "a\nb".encode("utf-16-le"), "UTF-8"),
        ("l.txt", "0 a\n1 b\n1 c", "index 1 is given twice"),
        ("l.txt", "Classes\n0 a\n1 b", "line 1 .* has no index"),
        ("l.txt", "0 a\n999999999 b", "index 999999999"),
        ("l.csv", "index\n0\n1", "none of names"),
        ("l.csv", "a,b\nc,d", "header"),
        ("l.csv", "index,name\n0,tench, Tinca", "line 2 has more columns"),
        ("l.json", '{"0": "a", "0": "b"}', "twice"),
        ("l.json", "[" * 100_000, "not valid JSON"),
        ("l.txt", "{0: 'a', 0: 'b'}", "twice"),
        ("l.txt", "{0: 'a', 1: open('x')}", "nor a Python literal"),
        ("l.txt", "My\nown\nlist\n0,a\n1,b", "line 1 .* has no index"),
        ("l.txt", "<?xml version='1.0'?>\n<labels/>", "this is XML"),
        ("l.txt", "classes = 2\nnames = data/obj.names", "a file of settings"),
        ("l.txt", "version https://git-lfs.example/spec\nsize 9", "Git LFS pointer"),
        ("l.yaml", "train: a\nval: b", "under `names`"),
        ("l.yaml", "nc: 3\nnames: [a, b]", "nc differs"),
        ("l.yaml", "names:\n  0: a\n  0: b", "twice"),
        ("l.yaml", "[" * 1000, "not valid YAML"),
        ("l.pbtxt", "item { id: 1 name: 'a'", "closing brace"),
        ("r.toml", "[picture]\nresise = 'crop'", "picture.resise: did you mean picture.resize"),
        ("r.toml", "mean = 1", "did you mean picture.mean"),
        ("r.toml", "task = 'detect'", "one of classification, detection"),
        ("r.toml", "top_k = true", "whole number"),
        ("r.toml", "[picture]\nmean = 1", "give both"),
        ("r.toml", "[picture]\nmean = 1\nstd = 0", "cannot be 0"),
        ("r.toml", "threshold = nan", "must be a number"),
        ("r.toml", "task = ", "not a valid recipe"),
        ("r.toml", "a = " + "[" * 5000, "not a valid recipe"),
        ("r.toml", "labels = 'gone.txt'", "cannot read"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_unclear_file_is_refused_with_the_cause(prepared, name, content, words):
    with pytest.raises(Rejected, match=words):
        prepared(name, content)


def test_flags_outrank_the_recipe_and_its_labels_lie_beside_it(prepared, tmp_path):
    (tmp_path / "names.txt").write_text("a\nb")
    text = "\ufefflabels = 'names.txt'\r\n[picture]\r\nmean = 1\r\nstd = 2\r\nresize = 'crop'\r\n"
    ready = prepared("r.toml", text, mean=[5.0])
    assert ready.labels == ["a", "b"]
    assert ready.recipe == {
        "format": 1,
        "activation": "softmax",
        "picture": {"mean": [5], "std": 2, "resize": "crop"},
    }


def test_device_ignores_a_key_from_a_newer_recipe():
    assert (
        read_recipe({"picture": {"blur": 1, "fill": 7}, "requires": ["picture.fill"]}).picture.fill
        == 7
    )


def test_labels_and_scaling_in_the_model_file_need_no_options(tmp_path):
    model = models.fixed(tmp_path / "m", [1, 4, 4, 3], {"y": [[0.1, 0.9]]}, "float32")
    models.add_metadata(model, "a\nb\n", [127.5], [64.0])
    ready = prepare(model)
    assert (ready.labels, ready.recipe["picture"]) == (["a", "b"], {"mean": [127.5], "std": [64]})
    assert prepare(model, mean=[0], std=[1]).recipe["picture"] == {"mean": [0], "std": [1]}


@pytest.mark.parametrize(
    "example",
    sorted(Path(__file__).parents[3].glob("configs/recipes/*.toml")),
    ids=lambda path: path.name,
)
def test_example_recipe_is_valid(tmp_path, example):
    (tmp_path / "l").write_text("a\nb")
    assert prepare(models.picky(tmp_path / "m"), recipe=example, labels=tmp_path / "l").recipe[
        "task"
    ]
