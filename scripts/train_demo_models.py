"""Trains the demo's two digit classifiers, and writes them as TFLite files.

    python scripts/train_demo_models.py [FOLDER]

Both are one hidden layer over the pixels. v1 sees a few tidy digits, and v2 many sloppy ones, like
those that the demo sends. Every seed is fixed.
"""

import argparse
import random
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from modeldrop.tools.demo import digits

Array = NDArray[Any]
Layer = tuple[Array, Array]

LESSONS = {"v1": (200, 0.3), "v2": (6000, 1.0)}
"""How many pictures each version sees, and how sloppy they are."""
HIDDEN, STEPS, BATCH, RATE = 32, 4000, 64, 0.3


def examples(count: int, sloppiness: float, seed: str) -> tuple[Array, Array]:
    chance, labels = random.Random(seed), np.arange(count) % 10
    pictures = [np.asarray(digits.draw(int(label), chance, sloppiness)) for label in labels]
    return np.reshape(pictures, (count, -1)) / 255, labels


def forward(layers: list[Layer], pixels: Array) -> tuple[Array, Array]:
    (first, first_bias), (second, second_bias) = layers
    hidden = np.maximum(pixels @ first.T + first_bias, 0)
    return hidden, hidden @ second.T + second_bias


def train(pixels: Array, labels: Array) -> list[Layer]:
    """Stochastic gradient descent on the cross-entropy, at a rate that falls to zero."""
    chance = np.random.default_rng(0)
    layers = [
        (chance.normal(0, np.sqrt(2 / inputs), (outputs, inputs)), np.zeros(outputs))
        for inputs, outputs in ((pixels.shape[1], HIDDEN), (HIDDEN, 10))
    ]
    for step in range(STEPS):
        batch = chance.integers(len(labels), size=BATCH)
        hidden, logits = forward(layers, pixels[batch])
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        error = odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[labels[batch]]
        errors = error @ layers[1][0] * (hidden > 0), error
        rate = RATE * (1 - step / STEPS) / BATCH
        for (weights, bias), seen, blame in zip(
            layers, (pixels[batch], hidden), errors, strict=True
        ):
            weights -= rate * blame.T @ seen
            bias -= rate * blame.sum(axis=0)
    return layers


def table(kind: str, **fields: Any) -> Any:
    made = getattr(schema, f"{kind}T")()
    vars(made).update(fields)
    return made


def to_tflite(layers: list[Layer]) -> bytes:
    model = table("Model", version=3, buffers=[table("Buffer")], operatorCodes=[])
    graph = table("SubGraph", tensors=[], operators=[])

    def tensor(name: str, shape: list[int], **more: int) -> int:
        graph.tensors.append(table("Tensor", name=name, shape=shape, **more))
        return len(graph.tensors) - 1

    def constant(name: str, value: Array, kind: str = "FLOAT32") -> int:
        model.buffers.append(table("Buffer", data=value.astype(kind.lower()).ravel().view("u1")))
        stored = {"buffer": len(model.buffers) - 1, "type": getattr(schema.TensorType, kind)}
        return tensor(name, list(value.shape), **stored)

    def apply(name: str, inputs: list[int], output: int, options: str, **fields: Any) -> int:
        code = getattr(schema.BuiltinOperator, name)
        model.operatorCodes.append(
            table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code)
        )
        graph.operators.append(
            table(
                "Operator",
                opcodeIndex=len(model.operatorCodes) - 1,
                inputs=inputs,
                outputs=[output],
                builtinOptionsType=getattr(schema.BuiltinOptions, options),
                builtinOptions=table(options, **fields),
            )
        )
        return output

    picture, row = tensor("picture", [1, digits.SIDE, digits.SIDE, 1]), [1, digits.SIDE**2]
    shape = constant("shape", np.array(row), "INT32")
    value = apply("RESHAPE", [picture, shape], tensor("row", row), "ReshapeOptions", newShape=row)
    for name, (weights, bias), activation in zip(
        ("hidden", "logits"), layers, ("RELU", "NONE"), strict=True
    ):
        value = apply(
            "FULLY_CONNECTED",
            [value, constant(f"{name}/weights", weights), constant(f"{name}/bias", bias)],
            tensor(name, [1, len(bias)]),
            "FullyConnectedOptions",
            fusedActivationFunction=getattr(schema.ActivationFunctionType, activation),
        )
    scores = apply("SOFTMAX", [value], tensor("scores", [1, 10]), "SoftmaxOptions", beta=1.0)
    graph.inputs, graph.outputs, model.subgraphs = [picture], [scores], [graph]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the demo's models.")
    parser.add_argument("folder", nargs="?", type=Path, default=Path(digits.__file__).parent)
    folder = parser.parse_args().folder
    pixels, labels = examples(1000, 1.0, "held out")
    for version, (count, sloppiness) in LESSONS.items():
        layers = train(*examples(count, sloppiness, "training"))
        path = folder / f"digits-{version}.tflite"
        path.write_bytes(to_tflite(layers))
        right = np.mean(forward(layers, pixels)[1].argmax(axis=1) == labels)
        print(f"{path}: {right:.1%} of {len(labels)} unseen digits")


if __name__ == "__main__":
    main()
