"""The user's own Python: `prepare` makes a model's inputs, and `interpret` reads its outputs."""

import ast
import copy
import importlib.util
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
import orjson

from modeldrop.protocol.errors import Code, ModeldropError, Rejected
from modeldrop.protocol.text import printable
from modeldrop.runtimes.base import DTYPES, Array, Signature, Tensors, TensorSpec
from modeldrop.worker import tensors
from modeldrop.worker.decode.image import picture_format, upright_pixels
from modeldrop.worker.decode.request import DecodedRequest
from modeldrop.worker.decode.windows import Window
from modeldrop.worker.tasks.base import Labels, Prediction
from modeldrop.worker.tensors import bad_input, described

_MODULE = "modeldrop_user_code"
_PLACES = {"box": ("xmin", "ymin", "xmax", "ymax"), "point": ("x", "y")}


class _Parameters(Mapping[str, Any]):
    """Notes those that the code reads, so that the result can list the rest as ignored."""

    def __init__(self, request: DecodedRequest) -> None:
        self._request, self._given = request, request.options.given

    def __getitem__(self, name: str) -> Any:
        self._request.read_by_code |= {name}
        # The next job may share these values.
        return copy.deepcopy(self._given[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._given)

    def __len__(self) -> int:
        return len(self._given)


class Job:
    """What the user's functions see. `prepare` may set attributes on it for `interpret`."""

    def __init__(
        self, request: DecodedRequest, window: Window | None, labels: Labels, max_pixels: int
    ) -> None:
        self.payload, self.labels = request.payload or b"", labels
        self.parameters = _Parameters(request)
        self._request, self._window, self._max_pixels = request, window, max_pixels

    @property
    def sound(self) -> Array:
        if self._window is None:
            self.refuse("this release takes a sound, at the rate in its recipe's [sound]")
        return self._window.samples.copy()

    @cached_property
    def picture(self) -> Array:
        kind = picture_format(self.payload)
        if kind is None:
            self.refuse("this release takes a JPEG, PNG, BMP or WebP picture")
        return upright_pixels(self.payload, kind, self._max_pixels)

    @property
    def json(self) -> Any:
        if self._request.document is None:
            self.refuse("this release takes JSON of its own form, and no request for tensors")
        return self._request.document

    @cached_property
    def tensors(self) -> dict[str, Array]:
        if not self._request.inputs:
            self.refuse("this release takes tensors: send a request with inputs, .npy or .npz")
        return {name: array.copy() for name, array in self._request.inputs.items()}

    def refuse(self, why: str) -> NoReturn:
        """Blames the job, and not the release."""
        raise bad_input(printable(str(why)))


class UserCode:
    job = Job

    def __init__(self, source: bytes, name: str, secret: bool = False) -> None:
        """Runs the file. Raises Rejected(LOAD_FAILED) if it fails or imports what is not here.

        Errors are logged, stored and published. If it is `secret`, they quote none of its values.
        """
        self._name, self._secret = printable(name), secret
        module = sys.modules[_MODULE] = ModuleType(_MODULE)
        try:
            tree = ast.parse(source, self._name)
            for package in _imports(tree):
                if package not in sys.modules and importlib.util.find_spec(package) is None:
                    raise ModuleNotFoundError(name=package)
            exec(compile(tree, self._name, "exec", dont_inherit=True), vars(module))
        except BaseException as error:
            message = self._explain(error)
            if isinstance(error, ModuleNotFoundError) and error.name:
                message = f"{self._name} imports {error.name}, which is not installed here"
            raise Rejected(Code.LOAD_FAILED, printable(message)) from None
        self._prepare = getattr(module, "prepare", None)
        self._interpret = getattr(module, "interpret", None)
        self.prepares, self.interprets = callable(self._prepare), callable(self._interpret)
        if not (self.prepares or self.interprets):
            raise Rejected(
                Code.BAD_RECIPE,
                f"{self._name} must define prepare(job), interpret(outputs, job) or both",
            )

    def prepare(self, job: Job, signature: Signature) -> dict[str, Array]:
        made = self._call(self._prepare, job)
        specs = {spec.name: spec for spec in signature.inputs}
        if not isinstance(made, Mapping) and len(specs) == 1 and made is not None:
            made = {signature.inputs[0].name: made}
        if not isinstance(made, Mapping) or made.keys() != specs.keys():
            takes = ", ".join(map(described, signature.inputs))
            raise self._fault("prepare", f"return an array for each of {takes}")
        try:
            return {name: _fitted(made[name], spec) for name, spec in specs.items()}
        except (Rejected, ValueError, TypeError) as error:
            raise self._fault("prepare", "return what the model takes", error) from None

    def interpret(self, outputs: Tensors, job: Job, signature: Signature) -> dict[str, Any]:
        real = {s.name: tensors.dequantize(outputs[s.name], s).copy() for s in signature.outputs}
        given = self._call(self._interpret, real, job)
        try:
            details = orjson.loads(orjson.dumps(given, _plain, orjson.OPT_NON_STR_KEYS))
            if not isinstance(details, dict):
                details = {"predictions": details}
            found = details.pop("predictions", [])
            if not isinstance(found, list):
                raise ValueError(f"it gave {tensors.shown(found)}")
            predictions = [_prediction(each, job.labels) for each in found]
        except (TypeError, ValueError) as error:
            rule = "return a list of predictions, or a dict, that JSON can hold"
            raise self._fault("interpret", rule, error) from None
        return {"predictions": predictions} | ({"details": details} if details else {})

    def _call(self, function: Callable[..., Any] | None, *arguments: Any) -> Any:
        assert function
        try:
            return function(*arguments)
        except ModeldropError:
            raise
        except BaseException as error:  # sys.exit() too must not end the worker.
            raise Rejected(Code.INFERENCE_FAILED, printable(self._explain(error))) from None

    def _explain(self, error: BaseException) -> str:
        """The last line of its traceback, and where in the user's file it arose."""
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == self._name]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        cause = error.msg if isinstance(error, SyntaxError) else str(error)
        last = type(error).__name__ + self._quoted(cause[:500])
        return f"{self._name}{f', line {line}' if line else ''}: {last}"

    def _fault(self, function: str, rule: str, cause: Exception | str = "") -> Rejected:
        message = f"{function} in {self._name} must {rule}{self._quoted(str(cause))}"
        return Rejected(Code.INFERENCE_FAILED, printable(message))

    def _quoted(self, cause: str) -> str:
        if not cause:
            return ""
        return " (the rest is withheld, as the code is encrypted)" if self._secret else f": {cause}"


def _imports(node: ast.AST) -> Iterator[str]:
    """Also those inside functions, which would otherwise fail only on a live job. One under `try`,
    `if` or `with` may be optional, and is left to the run."""
    if isinstance(node, ast.Import):
        yield from (alias.name.partition(".")[0] for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
        yield node.module.partition(".")[0]
    elif not isinstance(node, ast.Try | ast.If | ast.With):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child)


def _fitted(value: Any, spec: TensorSpec) -> Array:
    array = np.asarray(value)
    if array.dtype.hasobject:
        array = tensors.from_bytes(tensors.to_bytes(array), "BYTES", array.shape, spec.name)
    elif array.dtype.kind in "iub" and DTYPES[spec.datatype].kind == "f":
        array = array.astype(np.float64)
    return tensors.fit(array, spec)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, bytes):
        return value.decode()
    raise TypeError


def _prediction(given: Any, labels: Labels) -> Prediction:
    if not isinstance(given, dict):
        raise ValueError(f"a prediction is {tensors.shown(given)}, not a dict")
    prediction = {"label": None, "index": None, "score": None} | given
    for key, kinds in {"label": (str,), "index": (int,), "score": (int, float)}.items():
        if prediction[key] is not None and type(prediction[key]) not in kinds:
            raise ValueError(f"a {key} is {tensors.shown(prediction[key])}")
    if "label" not in given and labels and prediction["index"] is not None:
        if not 0 <= prediction["index"] < len(labels):
            raise ValueError(f"the index {prediction['index']} is beyond the labels")
        prediction["label"] = labels[prediction["index"]]
    for key in _PLACES.keys() & given.keys():
        names, place = _PLACES[key], given[key]
        values: Any = [place.get(name) for name in names] if isinstance(place, dict) else place
        if len(values) != len(names) or not all(map(math.isfinite, values)):
            raise ValueError(f"a {key} is not {', '.join(names)}")
        prediction[key] = dict(zip(names, values, strict=True))
    return prediction
