import importlib.util
import os

import numpy as np
import pytest

from modeldrop.compiler.tvm import targets
from modeldrop.runtimes import base


@pytest.fixture(scope="session")
def build():
    if not importlib.util.find_spec("tvm") and not os.environ.get("CI"):
        pytest.skip("apache-tvm is not installed")
    from modeldrop.compiler.tvm.build import build

    return build


class Compiled:
    """A library beside the model that it was compiled from."""

    def __init__(self, source, path, kernels):
        self.path, self.kernels = path, kernels
        runtime = "onnx" if source.suffix == ".onnx" else "litert"
        self.source = base.load(base.Source(runtime, {"model": str(source)}), 1)
        self.model = base.load(base.Source("tvm", {"model": str(path)}), 2)
        self.signature = self.model.describe().signatures[0]

    def noise(self, batch=1):
        random = np.random.default_rng(1)
        return {
            spec.name: random.uniform(-1, 1, [batch if n == -1 else n for n in spec.shape]).astype(
                base.DTYPES[spec.datatype]
            )
            for spec in self.signature.inputs
        }

    def assert_agrees(self, inputs=None, atol=2e-5):
        inputs = inputs or self.noise()
        expected = self.source.infer(inputs, self.signature.name)
        actual = self.model.infer(inputs, self.signature.name)
        assert list(actual) == list(expected)
        for name, array in expected.items():
            assert (actual[name].shape, actual[name].dtype) == (array.shape, array.dtype), name
            np.testing.assert_allclose(actual[name], array, rtol=1e-4, atol=atol, err_msg=name)


@pytest.fixture(scope="session")
def compiled(build, tmp_path_factory):
    def compile_and_load(source, target="native"):
        # No suffix, as in a device's store.
        path = tmp_path_factory.mktemp("library") / "0a1b2c"
        return Compiled(source, path, build(source, targets.resolve(target), path))

    return compile_and_load


class Onnx:
    """Builds a float ONNX graph. Tensors are known by the names that these methods return."""

    def __init__(self, path):
        self.onnx = pytest.importorskip("onnx")
        self.path, self.random = path, np.random.default_rng(0)
        self.nodes, self.inputs, self.constants = [], [], []

    def input(self, name, shape):
        self.inputs.append(self.onnx.helper.make_tensor_value_info(name, 1, shape))
        return name

    def constant(self, value, dtype="float32"):
        name = f"c{len(self.constants)}"
        self.constants.append(self.onnx.numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def weights(self, *shape):
        return self.constant(self.random.normal(size=shape) / np.sqrt(np.prod(shape[1:])))

    def op(self, kind, *inputs, **attributes):
        name = f"/{kind}:{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(kind, inputs, [name], **attributes))
        return name

    def conv(self, x, depth, channels, taps, group=1, **attributes):
        weights = self.weights(channels, depth // group, *taps)
        return self.op("Conv", x, weights, self.weights(channels), group=group, **attributes)

    def save(self, *outputs, opset=17):
        helper = self.onnx.helper
        results = [helper.make_tensor_value_info(name, 1, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.constants)
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8
        )
        self.onnx.save(self.onnx.shape_inference.infer_shapes(model), self.path)
        return self.path


@pytest.fixture
def net(tmp_path):
    return Onnx(tmp_path / "model.onnx")
