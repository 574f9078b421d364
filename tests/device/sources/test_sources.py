"""Real daemons that read a real RTSP server, files and folders."""

import itertools
import json
import re
import signal
import time

import numpy as np
import psutil
import pytest
import soundfile
from PIL import Image

from modeldrop.worker import sandbox
from rigs import models
from rigs.broker import free_port
from rigs.cameras import RtspServer, clip
from rigs.local import RECIPES
from rigs.pictures import quadrants, saved

FAST = "health_interval_s = 0.3\n[limits]\nsource_timeout_s = 2\n"


def streams(*rows):
    keys = ("name", "source", "model", "fps")
    return FAST + "".join(
        "[[streams]]\n"
        + "".join(f"{k} = {json.dumps(v)}\n" for k, v in zip(keys, row, strict=False))
        for row in rows
    )


def results(fleet, tail):
    return [json.loads(m.payload) for m in fleet.wire.on(f"modeldrop/devices/pi/results/{tail}")]


def problems(pi):
    return {p["detail"].split()[1].rstrip(","): p["code"] for p in pi.health()["problems"]}


def readers(pi):
    living = (child for child in pi.workers() if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in living if "modeldrop.reader" in child.cmdline()]


@pytest.fixture
def server(corpus, tmp_path):
    parrot = Image.open(corpus / "inputs/parrot.jpg")
    sizes = [parrot.resize(size) for size in ((320, 240), (400, 300))]
    made = RtspServer(birds=clip(tmp_path / "birds.mp4", sizes, 120))
    yield made
    made.kill()


def test_parrot_s_box_comes_back_as_macaw_through_a_swap(fleet, corpus, server, scale, tmp_path):
    url = server.url("birds")
    pi = fleet.daemon("pi", streams(("door", url, "m", 5), ("door", url, "birds", 1)))
    fleet.wire.subscribe("modeldrop/devices/pi/results/#")
    classifier = corpus / "models/mobilenet_v2_1.0_224_quant.tflite"
    fleet.push(classifier, labels=corpus / "labels/imagenet_labels.txt", name="birds", version="b")
    recipe = tmp_path / "ssd.toml"
    recipe.write_text((RECIPES / "ssd.toml").read_text() + '[then]\nmodel = "birds"\n')

    def push_detector(version):
        model, labels = "models/ssd_mobilenet_v1_coco_uint8.tflite", "labels/ssdlite_labelmap.txt"
        fleet.push(corpus / model, recipe=recipe, labels=corpus / labels, version=version)
        pi.until(lambda: [r for r in results(fleet, "m/door") if r["model_version"] == version][2:])

    push_detector("1")
    for width in (320, 400):
        pi.until(lambda width=width: pi.health()["sources"]["door"]["width"] == width)
    before = len(results(fleet, "m/door"))
    push_detector("2")

    answered = results(fleet, "m/door")
    for result in answered:
        box = result["predictions"][0]
        assert (box["label"], box["then"]["predictions"][0]["label"]) == ("bird", "macaw")
        assert (result["parameters"]["source"], box["then"]["model_version"]) == ("door", "b")
    assert [v for v, _ in itertools.groupby(r["model_version"] for r in answered)] == ["1", "2"]
    numbers = [int(result["id"].rpartition("-")[2]) for result in answered]
    assert set(np.diff(numbers)) == {1}, "a frame was taken and not answered"
    # The full run is for an idle machine.
    gap_s = np.diff([result["parameters"]["time"] for result in answered[before - 1 :]]).max()
    print(f"The longest gap around the swap was {gap_s:.2f} s.")
    assert gap_s <= scale(5, 1)

    assert results(fleet, "birds/door")[-1]["predictions"][0]["label"] == "macaw"
    assert len(readers(pi)) == 1
    door = pi.health()["sources"]["door"]
    assert door["frames"] > door["skipped"] > 0 and door["fps"] > 0 and door["age_ms"] > 0


def test_results_resume_after_a_kill_a_freeze_and_a_crash(fleet, server, tmp_path):
    url, names = server.url("birds"), ("tcp", "udp")
    rows = [(name, f"{url}#transport={name}", "m", 10) for name in names]
    pi = fleet.daemon("pi", streams(*rows, ("locked", server.url("birds", "hunter3"), "m")))
    fleet.wire.subscribe("modeldrop/devices/pi/results/#")
    fleet.push(models.fixed(tmp_path / "m", [1, 8, 8, 3], {"y": [[0.25, 0.75]]}))

    def await_results():
        counts = {name: len(results(fleet, f"m/{name}")) for name in names}
        pi.until(lambda: all(len(results(fleet, f"m/{n}")) > c + 2 for n, c in counts.items()))
        pi.until(lambda: problems(pi) == {"locked": "not_permitted"})

    def crash_the_readers():
        for child in readers(pi):
            assert "hun" not in str([child.cmdline(), child.environ()])
            child.send_signal(signal.SIGSEGV)

    def signal_the_server(number):
        return lambda: server.process.send_signal(number)

    await_results()
    for fault, mend, code in (
        (server.kill, server.start, "source_unavailable"),
        (*map(signal_the_server, (signal.SIGSTOP, signal.SIGCONT)), "source_unavailable"),
        (crash_the_readers, lambda: None, "worker_crashed"),
    ):
        fault()
        pi.until(lambda code=code: [problems(pi).get(name) for name in names] == [code, code])
        mend()
        await_results()
    assert "it has sent nothing for 2 s" in pi.log() and "Segmentation" in pi.log()
    said = [pi.log(), *fleet.said.values(), *(m.payload for m in fleet.wire.on("#"))]
    assert not any(secret in str(said) for secret in ("hun#", "hun%", "hunter3"))
    assert pi.stop() == 0


def test_device_with_no_source_imports_nothing_for_them(fleet):
    pi = fleet.daemon("pi", "", "--stream", "a=m", wrapper=["env", "PYTHONPROFILEIMPORTTIME=1"])
    imported = re.findall(r"(?m)^import time:.*\| +(\S+)$", pi.log())
    assert "modeldrop.device.daemon" in imported
    assert not [name for name in imported if re.match(r"av\b|modeldrop.*\.(reader|sources)", name)]


def test_model_s_code_cannot_read_a_config_that_holds_a_password(fleet, tmp_path):
    if not sandbox.has_landlock():
        pytest.skip("this kernel has no Landlock")
    pi = fleet.daemon("pi", streams(("door", f"rtsp://me:hunter2@127.0.0.1:{free_port()}", "x")))
    code = f"def prepare(job):\n    open({str(pi.config_file)!r})\n"
    (tmp_path / "code.py").write_text(code)
    (tmp_path / "recipe.toml").write_text('[code]\nfile = "code.py"\n')
    fleet.push(models.affine(tmp_path / "m", 2, 0), recipe=tmp_path / "recipe.toml")
    assert "PermissionError" in pi.ask("m", b"anything")["error"]


def test_each_picture_that_a_folder_gains_is_answered_in_order(fleet, tmp_path):
    folder, picture = tmp_path / "drop", saved(quadrants(), "JPEG")
    folder.mkdir()
    (folder / "old.jpg").write_bytes(picture)
    pi = fleet.daemon("pi", FAST, "--stream", f"file:{folder}=m")
    fleet.wire.subscribe("modeldrop/devices/pi/results/#")
    pi.until(lambda: problems(pi) == {"drop": "unknown_model"})
    names = [f"{number}.jpg" for number in range(5)]
    for name in (*names, "notes.txt"):
        (folder / name).write_bytes(picture)
    (folder / "day").mkdir()
    (folder / "day/late.JPG").write_bytes(picture)
    fleet.push(models.fixed(tmp_path / "m", [1, 8, 8, 3], {"y": [[0.25, 0.75]]}))
    pi.until(lambda: len(results(fleet, "m/drop")) == 6)
    assert [result["id"] for result in results(fleet, "m/drop")] == [*names, "day/late.JPG"]


def test_folder_s_files_wait_for_a_model_that_loads_and_one_too_large_gets_an_error(
    fleet, tmp_path
):
    (folder := tmp_path / "drop").mkdir()
    rows = [("drop", f"file:{folder}", model) for model in ("m", "slow")]
    pi = fleet.daemon("pi", streams(*rows).replace("[limits]", "[limits]\nmax_job_bytes = 9000"))
    fleet.wire.subscribe("modeldrop/devices/pi/results/#")
    model, hold = models.fixed(tmp_path / "m", [1, 8, 8, 3], {"y": [[0.5]]}), tmp_path / "hold"
    (tmp_path / "code.py").write_text(
        f"import os, time\nwhile os.path.exists({str(hold)!r}):\n    time.sleep(0.02)\n"
        "def interpret(outputs, job):\n    return []\n"
    )
    (tmp_path / "recipe.toml").write_text('[code]\nfile = "code.py"\n')
    fleet.push(model)
    fleet.push(model, name="slow", recipe=tmp_path / "recipe.toml")
    pi.stop()
    hold.touch()
    pi.start()
    pi.until(lambda: pi.health()["sources"]["drop"]["connected"])
    (folder / "small.jpg").write_bytes(saved(quadrants(), "JPEG"))
    (folder / "large.bmp").write_bytes(saved(quadrants(), "BMP"))
    assert "outputs" in pi.ask("m", saved(quadrants(), "JPEG"))
    hold.unlink()
    for tail in ("m/drop", "slow/drop"):
        pi.until(lambda tail=tail: len(results(fleet, tail)) == 2, timeout=30)
        codes = [(result["id"], result.get("code")) for result in results(fleet, tail)]
        assert codes == [("small.jpg", None), ("large.bmp", "too_large")]


def test_video_is_answered_with_no_broker_and_health_names_a_model_that_does_not_fit(
    fleet, tmp_path
):
    source = f"file:{clip(tmp_path / 'v.mp4', [quadrants()], 1)}"
    pi = fleet.daemon("pi", "spool_bytes = 999_999\n" + streams(("door", source, "m", 10)))
    fleet.push(models.fixed(tmp_path / "m", [1, 8, 8, 3], {"y": [[0.25, 0.75]]}))
    pi.stop()
    pi.broker_url = f"mqtt://127.0.0.1:{free_port()}"
    pi.start(ready=False).until((pi.state_dir / "spool/format-1.sqlite").exists)
    pi.stop()
    fleet.wire.subscribe("modeldrop/devices/pi/results/#")
    pi.broker_url, back = fleet.broker.url, time.time()
    pi.start().until(
        lambda: [r for r in results(fleet, "m/door") if r["parameters"]["time"] > back]
    )
    times = [result["parameters"]["time"] for result in results(fleet, "m/door")]
    assert times == sorted(times) and times[0] < back

    fleet.client.remove("m", key=fleet.key, to="all")
    pi.until(lambda: problems(pi) == {"door": "unknown_model"})
    fleet.push(models.affine(tmp_path / "numbers", 2, 0))
    pi.until(lambda: problems(pi) == {"door": "bad_config"})
    assert "takes no pictures" in pi.health()["problems"][0]["detail"]


def remembering(path, size):
    """y is x, and `runs` counts the windows since the state was last reset."""
    model = models.Model()
    graph = model.graph()
    x, before = graph.input("x", [1, size]), graph.input("before", [1])
    graph.op("ADD", [x, graph.constant([0])], [graph.output("y", [1, size])], "AddOptions")
    for name in ("runs", "after"):
        graph.op("ADD", [before, graph.constant([1])], [graph.output(name, [1])], "AddOptions")
    return model.save(path)


def test_sound_reaches_each_model_sample_for_sample_and_as_one_sequence(fleet, tmp_path):
    ramp, source = np.arange(-16000, 16000, dtype=np.int16), f"file:{tmp_path}/ramp.wav"
    soundfile.write(tmp_path / "ramp.wav", ramp, 16000)
    pi = fleet.daemon("pi", streams(("mic", source, "plain"), ("mic", source, "m")))
    fleet.wire.subscribe("modeldrop/devices/pi/results/#")
    (recipe := tmp_path / "recipe.toml").write_text("[sound]\nrate = 16000\n")
    fleet.push(models.identity(tmp_path / "plain", [1, 4000]), recipe=recipe, name="plain")
    recipe.write_text('sound = {rate = 16000}\nstate = {before = "after"}\n')
    fleet.push(remembering(tmp_path / "m", 1000), recipe=recipe)

    def output(model, name):
        outputs = (o for result in results(fleet, f"{model}/mic") for o in result["outputs"])
        return np.array([value for o in outputs if o["name"] == name for value in o["data"]])

    pi.until(lambda: len(output("m", "y")) > len(ramp))
    for model in ("plain", "m"):
        assert set(np.diff(np.rint(output(model, "y") * 32768))) == {1, 1 - len(ramp)}
    runs = output("m", "runs")
    assert list(runs) == list(range(1, len(runs) + 1))
    assert pi.health()["sources"]["mic"]["gaps"] == 0

    readers(pi)[0].kill()
    pi.until(lambda: list(output("m", "runs")).count(1) == 2)
    mic = pi.until(lambda: (health := pi.health()["sources"]["mic"])["gaps"] and health)
    assert mic["gaps"] == 1 and mic["lost_s"] > 0
