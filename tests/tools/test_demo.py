import random
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from ai_edge_litert.interpreter import Interpreter

from modeldrop.tools.demo import digits
from rigs.fleet import COMMAND, clean_environment
from rigs.waiting import until

TRAINER = Path(__file__).parents[2] / "scripts" / "train_demo_models.py"


@pytest.fixture
def kept(tmp_path):
    """`demo --keep`, once it has said all that it has to say."""
    output, scratch = tmp_path / "output", tmp_path / "a folder"
    scratch.mkdir()
    # Settings meant for a real fleet, which the demo must ignore.
    stray = {"MODELDROP_UPDATE_BROKER": "not a URL", "MODELDROP_PREFIX": "elsewhere"}
    with output.open("w") as file:
        process = subprocess.Popen(
            [*COMMAND, "demo", "--keep"],
            env=clean_environment() | stray | {"TMPDIR": str(scratch)},
            stdout=file,
            stderr=file,
        )
    try:
        until(
            lambda: "Ctrl-C" in output.read_text() or process.poll() is not None,
            180,
            what=output.read_text,
        )
        assert process.poll() is None, output.read_text()
        yield SimpleNamespace(process=process, said=output.read_text, scratch=scratch)
    finally:
        process.terminate()
        process.wait(60)


def test_demo_swaps_under_load_refuses_a_forgery_and_its_commands_work(kept):
    said = kept.said()
    rows = {
        version: (int(count), int(right))
        for version, count, right in re.findall(r"^(v\d) +(\d+) +(\d+) ", said, re.MULTILINE)
    }
    total = rows["v1"][0] + rows["v2"][0]
    assert f"Sent {total}, answered {total}, lost 0." in said
    assert 0.5 < rows["v1"][1] / rows["v1"][0] < 0.9 < rows["v2"][1] / rows["v2"][0]
    assert int(re.search(r"during that push: (\d+)", said)[1]) > 0
    assert "refused it (bad_signature)" in said
    assert "It serves v2." in said

    commands = re.findall(r"^  ((?:cd|export|modeldrop|mosquitto_pub) .*)", said, re.MULTILINE)
    tried = subprocess.run(
        ["bash", "-ec", "\n".join([*commands, "modeldrop status"])],
        env=clean_environment(),
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert tried.returncode == 0, tried.stdout + tried.stderr
    assert re.search(r"7\.png: digits v2 .*\n +[\d.]+ +7\n", tried.stdout), tried.stdout
    assert re.search(r"demo-board +online .* digits +v2", tried.stdout.rpartition("1 done")[2])

    family = psutil.Process(kept.process.pid).children(recursive=True)
    assert len(family) >= 2
    kept.process.send_signal(signal.SIGTERM)
    assert kept.process.wait(60) == 0
    assert kept.said() == said
    assert not psutil.wait_procs(family, 30)[1]
    assert not list(kept.scratch.iterdir())


def test_demo_without_its_broker_names_what_to_install():
    program = "import sys; sys.modules['amqtt'] = None; from modeldrop.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "demo"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "pip install 'amqtt" in done.stderr


def test_training_script_reproduces_the_shipped_models(tmp_path):
    environment = clean_environment() | {"OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, TRAINER, tmp_path], check=True, env=environment)
    chance = random.Random("test")
    pictures = [np.float32(digits.draw(n % 10, chance))[None, ..., None] / 255 for n in range(300)]

    def read(model):
        interpreter = Interpreter(str(model))
        interpreter.allocate_tensors()
        for picture in pictures:
            interpreter.set_tensor(interpreter.get_input_details()[0]["index"], picture)
            interpreter.invoke()
            yield interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).argmax()

    for name in ("digits-v1.tflite", "digits-v2.tflite"):
        shipped, retrained = (
            list(read(f / name)) for f in (Path(digits.__file__).parent, tmp_path)
        )
        # Another CPU rounds differently, so the files need not be the same to the byte.
        assert np.mean(np.equal(shipped, retrained)) > 0.97
