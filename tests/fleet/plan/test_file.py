"""Reading a fleet file, and telling without a runtime whether its releases have changed."""

import shutil
import tomllib

import onnx
import pytest

from modeldrop.fleet.deploy.options import ReleaseOptions
from modeldrop.fleet.plan.changes import toml_value
from modeldrop.fleet.plan.file import ModelTable, read_fleet_file
from modeldrop.fleet.plan.fingerprint import Fingerprints
from modeldrop.protocol.errors import Rejected

M = '[all.models.m]\nfiles = "m.tflite"\n'
RELEASE = f'[all.models.m]\nrelease = "{"0" * 64}"\n'


def read(folder, text):
    (folder / "fleet.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_fleet_file(folder / "fleet.toml")


def test_every_option_of_push_is_a_key():
    assert ReleaseOptions.__optional_keys__ - ModelTable.model_fields.keys() == {"name"}


def test_paths_are_relative_to_the_file_however_it_was_saved(tmp_path):
    text = M + 'labels = "é/l.txt"\nsamples = ["a", {file = "b=", label = "c"}]\nwaves = "1,50%"\n'
    text += "mean = 127\nstd = [1, 2.5, 3]\nshadow = 0.9\nprobation = 5\nmin_jobs = 7\n"
    [entry] = read(tmp_path, text).entries
    assert entry.inputs.models == [tmp_path / "m.tflite"]
    assert entry.inputs.labels == tmp_path / "é/l.txt"
    assert entry.inputs.samples == [(tmp_path / "a", None), (tmp_path / "b=", "c")]
    assert (entry.inputs.mean, entry.inputs.std) == ([127], [1, 2.5, 3])
    assert (entry.options.gates.shadow.agreement, entry.options.gates.probation_s) == (0.9, 5)
    assert (entry.rollout.waves, entry.rollout.min_jobs) == (("1", "50%", "100%"), 7)
    assert read(tmp_path, "\ufeff" + text.rstrip().replace("\n", "\r\n")).entries == [entry]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (M + "max-latency-ms = 1", "in [all.models.m]; did you mean max_latency_ms?"),
        (M + 'samples = [{file = "a", lable = "b"}]', "did you mean label?"),
        ("[group.lab.models.m]", "unknown key group at the top; did you mean groups?"),
        ("[all.model.m]", "did you mean models?"),
        ("[models.m]", "belong to a target"),
        ("[devices.pi.local.models.m]", "A name with a dot needs quotes"),
        ('[devices."a/b".models.m]', "not a valid device name"),
        ('[all.models."#"]', "not a valid model name"),
        ("[[all.models.m]]", "must be a table"),
        ("[all.models.m]", "[all.models.m]: give exactly one of files, release and remove"),
        (M + "version = 1.10", "put it in quotes"),
        (M + 'pin = "no"', "pin: Input should be a valid boolean"),
        (M + "probation = nan", "probation: "),
        (M + 'waves = "5,2"', "wave 2 adds no device"),
        (M + "waves = 1\npin = true", "waves does not go with pin"),
        (M + "min_jobs = 5", "min_jobs goes with waves"),
        (M + 'mirror = "https://example.org"', "mirror needs mirror_dir"),
        (M + 'labels = "a\\u0000"', "labels: "),
        (M + 'encrypt = "k"\n[groups.g.models.m]\nfiles = "m"', "[groups.g.models.m] is not"),
        (RELEASE, "release needs its version"),
        (RELEASE + 'version = "1"\nlabels = "l"', "labels goes with files"),
        (M + M, "line 3"),
        ("# nothing", "it is empty"),
        ("[all.settings]\nhold_update = true", "did you mean hold_updates?"),
        ('[all.settings]\nstate_dir = "x"', "state_dir cannot be set"),
        ("format = 2", "it has format 2"),
        pytest.param(M.encode("utf-16"), "is not UTF-8", id="utf-16"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param("#" * (2 << 20), "larger than 1 MiB", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, complaint):
    with pytest.raises(Rejected) as caught:
        read(tmp_path, text)
    assert complaint in caught.value.message and "fleet.toml" in caught.value.message


def test_the_fingerprint_follows_every_file_that_goes_into_a_release(tmp_path):
    folder = tmp_path / "repository"
    (folder / "export").mkdir(parents=True)
    weights = onnx.helper.make_tensor("w", onnx.TensorProto.FLOAT, [4], bytes(16), raw=True)
    x, y = (onnx.helper.make_tensor_value_info(name, 1, [1, 4]) for name in "xy")
    node = onnx.helper.make_node("Add", ["x", "w"], ["y"])
    model = onnx.helper.make_model(onnx.helper.make_graph([node], "g", [x], [y], [weights]))
    apart = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(model, folder / "export/model.onnx", **apart)
    texts = {"export/config.json": "{}\n", "labels.txt": "a\nb\n", "steps.py": "", "sample": "s"}
    texts["recipe.toml"] = 'labels = "labels.txt"\n[code]\nfile = "steps.py"\n'
    for name, text in texts.items():
        (folder / name).write_text(text)
    table = '[all.models.m]\nfiles = "export"\nrecipe = "recipe.toml"\nsamples = ["sample"]\n'

    def fingerprint(folder, more=""):
        return Fingerprints().of(read(folder, table + more).entries[0])

    first = fingerprint(folder)
    clone = shutil.copytree(folder, tmp_path / "windows")
    for name in ("export/config.json", "labels.txt", "recipe.toml"):
        (clone / name).write_text("\ufeff" + texts[name], newline="\r\n")
    assert fingerprint(clone, "probation = 1") == first

    seen = [first, fingerprint(folder, 'version = "2"'), fingerprint(folder, "mean = 1")]
    for name in ("export/weights", *texts):
        with (folder / name).open("a") as file:
            file.write("z = 1\n")
        seen.append(fingerprint(folder))
    assert len(set(seen)) == len(seen)


def test_any_setting_is_written_as_one_line_of_toml():
    value = {"streams": [{"name": 'a"\n\x1b', "fps": 0.5, "in": {"x.y": [[1], []]}}], "on": True}
    for each in (value, value["streams"], "", 1e300):
        assert (
            "\n" not in toml_value(each) and tomllib.loads(f"v = {toml_value(each)}")["v"] == each
        )
