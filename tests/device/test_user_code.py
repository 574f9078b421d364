import pytest

from modeldrop import DeploymentError, ModeldropError
from rigs import released
from rigs.sounds import saved, tone


@pytest.fixture
def recipe(tmp_path):
    """recipe(expression) is a recipe whose code answers with that label."""

    def write(expression, preamble=""):
        (tmp_path / "mine.py").write_text(
            f"{preamble}\ndef interpret(outputs, job):\n    return [{{'label': {expression}}}]"
        )
        (tmp_path / "r.toml").write_text('code.file = "mine.py"')
        return tmp_path / "r.toml"

    return write


def test_code_is_served_and_its_exception_brings_back_the_last_release(fleet, affine, recipe):
    pi, model = fleet.daemon(), affine(2)
    fleet.push(model, recipe=recipe("f'{outputs[\"y\"].sum():g}'"), version="v1", wait="active")
    assert pi.ask("m")["predictions"][0]["label"] == "20"

    fleet.push(model, recipe=recipe("str(1 // 0)"), version="v2", probation=600)
    pi.ask("m")
    pi.until(lambda: pi.serving("m") == "v1")
    assert pi.update("m")["code"] == "inference_failed"
    assert "mine.py, line 3: ZeroDivisionError" in pi.update("m")["detail"]
    assert pi.ask("m")["predictions"][0]["label"] == "20"


def test_import_that_only_the_device_lacks_is_named_at_acceptance(
    fleet, affine, recipe, tmp_path, monkeypatch
):
    pi = fleet.daemon()
    (tmp_path / "only_here.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(DeploymentError):
        fleet.push(affine(2), recipe=recipe("'a'", "import only_here"))
    assert "mine.py imports only_here, which is not installed" in pi.update("m")["detail"]


def test_key_without_native_code_cannot_deploy_code(fleet, affine, recipe):
    pi = fleet.daemon("pi", f'[[trust]]\nkey = "{fleet.key}.pub"\nnative_code = false')
    fleet.push(affine(2), version="v1")
    with pytest.raises(ModeldropError) as raised:
        fleet.push(affine(2), recipe=recipe("'a'"), version="v2")
    assert (raised.value.code, pi.update("m")["code"]) == ("not_permitted", "not_permitted")
    assert pi.ask("m")["model_version"] == "v1"


def test_release_0_1_0_refuses_code_and_its_sound_samples_still_pass(
    fleet, affine, recipe, tmp_path
):
    old = released.daemon(fleet)
    with pytest.raises(ModeldropError, match="code"):
        fleet.push(affine(2), name="coded", recipe=recipe("'a'"))
    assert not old.serving("coded")

    # 0.1.0 records the first window of this sound, which it resamples on its own.
    (tmp_path / "s.wav").write_bytes(saved(tone(44100, 1, 3999), 44100))
    (tmp_path / "s.toml").write_text("sound.rate = 8000")
    options = "--recipe", tmp_path / "s.toml", "--sample", tmp_path / "s.wav"
    released.cli(fleet, "push", affine(3, size=100), "--all", "--name", "m", *options)
    new = fleet.daemon("new")
    new.until(lambda: new.serving("m"))
    assert new.ask("m", (tmp_path / "s.wav").read_bytes())["outputs"][0]["shape"] == [80, 100]
