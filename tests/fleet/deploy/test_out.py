"""`--out`: deployments go to a bundle, with or without a key and a broker."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from modeldrop import Client, Rejected, Unavailable
from modeldrop.compiler.inspection import inspect
from modeldrop.fleet.bundle.file import open_bundle
from rigs.fleet import clean_environment
from rigs.memory import MIB
from rigs.operating import deployments, retained, until_served

# The process's own peak: a worker that it starts loads the model, as a device would.
MEASURED = """
import atexit, os, sys
from modeldrop.cli.main import main
from rigs.memory import peak
atexit.register(lambda: print("peak", peak(os.getpid())))
main()
"""


def contents(path):
    with open_bundle(path) as bundle:
        return [(e.document, e.key_ids) for e in bundle.entries], sum(bundle.sizes.values())


def build_in_ci(broker, model, out, root):
    """The bundle's deployment, after a `push` with no key that stayed under 100 MiB."""
    arguments = ["push", model, "--name", "m", "--version", "v1", "--all", "--out", out]
    done = subprocess.run(
        [sys.executable, "-c", MEASURED, *arguments, "--broker", broker.url],
        env=clean_environment(),
        cwd=root / "tests",
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "were not checked" in done.stderr and "modeldrop sign" in done.stdout
    peak = int(done.stdout.rpartition("peak ")[2])
    print(f"{model.stat().st_size / 1e6:.0f} MB of {model.suffix}: peak {peak / MIB:.0f} MiB")
    assert peak < 100 * MIB
    ((deployment, key_ids),), stored = contents(out)
    assert (deployment.version, len(key_ids)) == ("v1", 0) and stored > model.stat().st_size
    return deployment


def test_onnx_weights_stay_out_of_the_commands_memory(broker, tmp_path, scale, pytestconfig):
    rows, model = scale(40, 200) * 250, tmp_path / "wide.onnx"
    weights = np.random.default_rng(0).random((rows, 1000), np.float32)
    x, y = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, size])
        for name, size in (("x", rows), ("y", 1000))
    )
    product = onnx.helper.make_node("MatMul", ["x", "w"], ["y"])
    graph = onnx.helper.make_graph(
        [product], "g", [x], [y], [onnx.numpy_helper.from_array(weights, "w")]
    )
    opset = onnx.helper.make_opsetid("", 17)
    onnx.save(onnx.helper.make_model(graph, opset_imports=[opset], ir_version=8), model)
    assert inspect(model).weight_bytes == weights.nbytes
    broker.stop()
    build_in_ci(broker, model, tmp_path / "release.bundle", pytestconfig.rootpath)


def test_release_is_built_with_no_key_and_no_broker_in_little_memory(
    fleet, simulate, affine, tmp_path, scale, pytestconfig
):
    model, out = affine(2, padding_bytes=scale(20, 200) * 1_000_000), tmp_path / "release.bundle"
    fleet.broker.stop()
    deployment = build_in_ci(fleet.broker, model, out, pytestconfig.rootpath)

    with pytest.raises(Unavailable):
        fleet.client.rollback("m", to="all", out=out)
    assert contents(out)[0][0][0] == deployment
    fleet.broker.start()
    fleet.rejoin()
    simulate("a")
    fleet.cli("sign", out, "--yes")
    fleet.cli("import", out)
    until_served(fleet, {"a": "v1"})


def test_bundle_builds_on_the_broker_or_on_an_export_and_publishes_nothing(fleet, affine, tmp_path):
    out, base = tmp_path / "out.bundle", tmp_path / "base.bundle"
    fleet.push(affine(2), version="v1", wait=None)
    fleet.push(affine(3), version="v2", wait=None)
    before = retained(fleet, "#")
    fleet.cli("export", "-o", base)

    def check(client, **options):
        options |= {"out": out, "to": ["devices/a", "devices/b"]}
        assert client.rollback("m", **options).state == "written"
        documents, stored = contents(out)
        assert [(d.target, d.version) for d, _ in documents] == [(t, "v1") for t in options["to"]]
        assert stored > affine(2).stat().st_size
        with pytest.raises(Rejected, match="choose a new version"):
            client.push(affine(4), name="m", version="v1", **options)
        client.remove("m", key=fleet.key, **options)
        assert [(d.action, list(ids)) for d, ids in contents(out)[0]] == [
            ("remove", [fleet.key_id])
        ] * 2

    with Client(fleet.broker.url, trust=[f"{fleet.key}.pub"]) as client:
        check(client)
        with pytest.raises(Rejected, match="waves cannot go through a file"):
            client.rollout(affine(4), name="m", to="all", out=out)
        with pytest.raises(Rejected, match="name a private key"):
            client.remove("m", to="all")
        assert retained(fleet, "#") == before and deployments(fleet).keys() == {"all"}
        fleet.broker.stop()
        check(client, base=base)
