"""Small TFLite models, written straight into the schema. A builder returns its path."""

import zipfile
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

_TYPES = {"object": "STRING"}


class Graph:
    """One subgraph. Tensors are known by the indexes that these methods return."""

    def __init__(self, model):
        self.model = model
        self.raw = schema.SubGraphT()
        self.raw.tensors, self.raw.operators, self.raw.inputs, self.raw.outputs = [], [], [], []

    def tensor(self, shape, dtype="float32", name=None, quantization=None):
        tensor, dtype = schema.TensorT(), np.dtype(dtype).name
        tensor.name = name or f"t{len(self.raw.tensors)}"
        tensor.type = getattr(schema.TensorType, _TYPES.get(dtype, dtype.upper()))
        tensor.shape = [abs(size) for size in shape]
        if -1 in shape:
            tensor.shapeSignature = list(shape)
        if quantization:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = [quantization[0]]
            tensor.quantization.zeroPoint = [quantization[1]]
        self.raw.tensors.append(tensor)
        return len(self.raw.tensors) - 1

    def input(self, name, shape, dtype="float32", quantization=None):
        self.raw.inputs.append(self.tensor(shape, dtype, name, quantization))
        return self.raw.inputs[-1]

    def output(self, name, shape, dtype="float32", quantization=None):
        self.raw.outputs.append(self.tensor(shape, dtype, name, quantization))
        return self.raw.outputs[-1]

    def constant(self, value, dtype="float32"):
        value = np.asarray(value, dtype)
        index = self.tensor(value.shape, dtype)
        self.raw.tensors[index].buffer = self.model.buffer(value.tobytes())
        return index

    def op(self, name, inputs, outputs, options=None, **fields):
        """`options` names a table of the schema, such as "WhileOptions". Returns output 0."""
        operator = schema.OperatorT()
        operator.opcodeIndex = self.model.opcode(name)
        operator.inputs, operator.outputs = inputs, outputs
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            operator.builtinOptions = getattr(schema, options + "T")()
            vars(operator.builtinOptions).update(fields)
        self.raw.operators.append(operator)
        return outputs[0] if outputs else None


class Model:
    def __init__(self):
        self.raw = schema.ModelT()
        self.raw.version = 3
        self.raw.buffers, self.raw.operatorCodes, self.raw.subgraphs = [schema.BufferT()], [], []

    def graph(self):
        graph = Graph(self)
        self.raw.subgraphs.append(graph.raw)
        return graph

    def buffer(self, data):
        buffer = schema.BufferT()
        buffer.data = np.frombuffer(data, np.uint8)
        self.raw.buffers.append(buffer)
        return len(self.raw.buffers) - 1

    def opcode(self, name):
        """A name that is not a built-in operator becomes a custom one."""
        code = schema.OperatorCodeT()
        code.builtinCode = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        if code.builtinCode == schema.BuiltinOperator.CUSTOM:
            code.customCode = name
        self.raw.operatorCodes.append(code)
        return len(self.raw.operatorCodes) - 1

    def save(self, path):
        return save(self.raw, path)


def read(path):
    return schema.ModelT.InitFromPackedBuf(bytearray(Path(path).read_bytes()), 0)


def save(raw, path):
    weights = sum(len(buffer.data) for buffer in raw.buffers if buffer.data is not None)
    builder = flatbuffers.Builder(weights + 65536)
    builder.Finish(raw.Pack(builder), file_identifier=b"TFL3")
    Path(path).write_bytes(builder.Output())
    return Path(path)


def affine(path, scale, offset, size=4, padding_bytes=0, seed=0):
    """FP32 x [1, size] -> y = x * scale + offset.

    The padding depends on `seed` alone, and lies at the same place whatever the scale and offset.
    """
    model = Model()
    graph = model.graph()
    x, y = graph.input("x", [1, size]), graph.output("y", [1, size])
    scaled = graph.op("MUL", [x, graph.constant([scale])], [graph.tensor([1, size])], "MulOptions")
    graph.op("ADD", [scaled, graph.constant([offset])], [y], "AddOptions")
    if padding_bytes:
        model.buffer(np.random.default_rng(seed).bytes(padding_bytes))
    return model.save(path)


def slow(path, offset=0):
    """INT32 n [1] -> INT32 y [1] = n + offset, by counting to n.

    A step takes a microsecond or so: 100_000 is a slow job, and 2**31 - 1 a hang.
    """
    model = Model()
    main, condition, body = model.graph(), model.graph(), model.graph()
    n, y = main.input("n", [1], "int32"), main.output("y", [1], "int32")
    ends = [main.tensor([1], "int32"), main.tensor([1], "int32")]
    start = main.constant([0], "int32")
    main.op("WHILE", [start, n], ends, "WhileOptions", condSubgraphIndex=1, bodySubgraphIndex=2)
    main.op("ADD", [ends[0], main.constant([offset], "int32")], [y], "AddOptions")

    count, limit = condition.input("count", [1], "int32"), condition.input("limit", [1], "int32")
    condition.op("LESS", [count, limit], [condition.output("more", [1], "bool")])

    count, limit = body.input("count", [1], "int32"), body.input("limit", [1], "int32")
    for name, value, step in (("next", count, 1), ("same", limit, 0)):
        after = body.output(name, [1], "int32")
        body.op("ADD", [value, body.constant([step], "int32")], [after], "AddOptions")
    return model.save(path)


def picky(path, rows=4):
    """INT32 index [1] -> FP32 y [1] = 10 * index. An index of `rows` or more is a runtime error."""
    model = Model()
    graph = model.graph()
    index, y = graph.input("index", [1], "int32"), graph.output("y", [1])
    graph.op("GATHER", [graph.constant(np.arange(rows) * 10), index], [y], "GatherOptions")
    return model.save(path)


def dividing(path):
    """INT32 n [1] -> y = -2**31 % n. On x86, an n of -1 kills the process with SIGFPE."""
    model = Model()
    graph = model.graph()
    n, y = graph.input("n", [1], "int32"), graph.output("y", [1], "int32")
    graph.op("FLOOR_MOD", [graph.constant([-(2**31)], "int32"), n], [y])
    return model.save(path)


def identity(path, shape, dtype="float32", quantization=None):
    """x -> y, unchanged: it shows what a job was turned into."""
    model = Model()
    graph = model.graph()
    x = graph.input("x", shape, dtype, quantization)
    y = graph.output("y", shape, dtype, quantization)
    size = graph.op("SHAPE", [x], [graph.tensor([len(shape)], "int32")], "ShapeOptions", outType=2)
    graph.op("RESHAPE", [x, size], [y])
    return model.save(path)


def echo(path, dtypes, shape):
    """An input for each name in `dtypes`, which is also an output."""
    model = Model()
    graph = model.graph()
    graph.raw.outputs = [graph.input(name, shape, dtype) for name, dtype in dtypes.items()]
    return model.save(path)


def fixed(path, input_shape, outputs, dtype="uint8"):
    """Answers any x with `outputs`, a dict of arrays: a stand-in for a trained head."""
    model = Model()
    graph = model.graph()
    graph.input("x", input_shape, dtype)
    for name, value in outputs.items():
        value = np.asarray(value)
        kind = "float32" if value.dtype.kind == "f" else "int32"
        operands = [graph.constant(value, kind), graph.constant([0], kind)]
        graph.op("ADD", operands, [graph.output(name, value.shape, kind)], "AddOptions")
    return model.save(path)


def dense(path, weights, softmax=False):
    """FP32 x [1, n] -> y = x @ weights.T, with or without a softmax."""
    model = Model()
    graph = model.graph()
    classes, size = np.shape(weights)
    x, y = graph.input("x", [1, size]), graph.output("y", [1, classes])
    logits = graph.tensor([1, classes]) if softmax else y
    operands = [x, graph.constant(weights), graph.constant(np.zeros(classes))]
    graph.op("FULLY_CONNECTED", operands, [logits], "FullyConnectedOptions")
    if softmax:
        graph.op("SOFTMAX", [logits], [y], "SoftmaxOptions", beta=1.0)
    return model.save(path)


def accumulator(path):
    """FP32 x [1, 1] -> y, the sum of every x since the last reset, kept in a resource variable."""
    model = Model()
    main, setup = model.graph(), model.graph()

    def variable(graph):
        handle = graph.tensor([], "int32")
        graph.raw.tensors[handle].type = schema.TensorType.RESOURCE
        return graph.op("VAR_HANDLE", [], [handle], "VarHandleOptions", sharedName="sum")

    setup.op("ASSIGN_VARIABLE", [variable(setup), setup.constant([[0]])], [])
    x, y = main.input("x", [1, 1]), main.output("y", [1, 1])
    main.op("CALL_ONCE", [], [], "CallOnceOptions", initSubgraphIndex=1)
    total = variable(main)
    main.op("ADD", [main.op("READ_VARIABLE", [total], [main.tensor([1, 1])]), x], [y], "AddOptions")
    main.op("ASSIGN_VARIABLE", [total, y], [])
    return model.save(path)


DAMAGE = ("the largest layer", "a middling layer", "one weight in twenty")


def damaged(source, path, how=DAMAGE[0]):
    """A copy with some weights shuffled. None if the model has no weights to speak of."""
    model, random = read(source), np.random.default_rng(0)
    kinds = {
        schema.TensorType.FLOAT32: "f4",
        schema.TensorType.UINT8: "u1",
        schema.TensorType.INT8: "i1",
    }
    layers = []
    for tensor in model.subgraphs[0].tensors:
        buffer = model.buffers[tensor.buffer]
        if tensor.type in kinds and buffer.data is not None and len(tensor.shape) in (2, 4):
            buffer.data = np.array(buffer.data)
            layers.append(buffer.data.view(kinds[tensor.type]))
    layers = sorted((layer for layer in layers if len(layer) >= 64), key=len, reverse=True)
    if not layers:
        return None
    if how == DAMAGE[2]:
        for layer in layers:
            chosen = random.random(len(layer)) < 0.05
            layer[chosen] = random.permutation(layer[chosen])
    else:
        random.shuffle(layers[DAMAGE.index(how) * len(layers) // 2])
    return save(model, path)


def add_metadata(path, labels, mean, std):
    """Embeds normalisation and a label file, or one for each locale in a dict.

    The numbers are fields of the metadata schema.
    """
    files = labels if isinstance(labels, dict) else {"": labels}
    builder = flatbuffers.Builder()

    def table(offsets, small=None):
        builder.StartObject(8)
        for field, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(field, offset, 0)
        for field, value in (small or {}).items():
            builder.PrependUint8Slot(field, value, 0)
        return builder.EndObject()

    def one(*items):
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()

    scaling = dict(enumerate(builder.CreateNumpyVector(np.float32(v)) for v in (mean, std)))
    inputs = one(table({4: one(table({1: table(scaling)}, {0: 1}))}))
    text = builder.CreateString
    named = [table({0: text(f"names{key}.txt"), 3: text(key)}, {2: 2}) for key in files]
    outputs = one(table({6: one(*named)}))
    builder.Finish(table({3: one(table({2: inputs, 3: outputs}))}), file_identifier=b"M001")
    model, entry = Model(), schema.MetadataT()
    model.raw = read(path)
    entry.name, entry.buffer = "TFLITE_METADATA", model.buffer(bytes(builder.Output()))
    model.raw.metadata = [entry]
    with zipfile.ZipFile(model.save(path), "a") as archive:
        for key, names in files.items():
            archive.writestr(f"names{key}.txt", names)
