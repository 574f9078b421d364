"""Turns a job's bytes into the inputs of a model."""

import codecs
import contextlib
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import orjson

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.recipe import Recipe
from modeldrop.runtimes.base import DTYPES, Array, Signature, TensorSpec
from modeldrop.worker import tensors
from modeldrop.worker.decode import npy
from modeldrop.worker.decode.audio import SoundFile, sound_format
from modeldrop.worker.decode.base64_files import file_in, from_base64
from modeldrop.worker.decode.dialects import Fields, from_instances
from modeldrop.worker.decode.header import Header, read_inputs, specs_for
from modeldrop.worker.decode.image import PictureInput, Placement, picture_format
from modeldrop.worker.decode.parameters import Options, parameters_of, read_options
from modeldrop.worker.decode.raw import RawInput
from modeldrop.worker.decode.windows import Recording, Windowing
from modeldrop.worker.ipc import HEADER_LENGTH, Limits
from modeldrop.worker.tensors import bad_input, described, shown

Properties = Mapping[str, str] | None

_MAX_ID = 256
_MAX_HEADER_TOKENS = 100_000
# Roughly what a parsed JSON value costs: its object, its place in a list, and the parser's node.
_BYTES_PER_VALUE = 64
_LARGE_JSON_BYTES = 2 << 20
_MARK_BYTES = {b",": 32, b"[": 96, b"{": 224, b'"': 32}
"""The memory of the object that each of these characters stands for, once parsed."""
_JSON_START = re.compile(rb"\s*[{\[]")
_STRING_OR_BRACE = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[{}]', re.DOTALL)


class DecodedRequest:
    """Filled in as decoding goes, so that a failure can still name the job."""

    options: Options
    inputs: dict[str, Array]
    """Empty for a sound. If the user's code prepares the inputs, these are the tensors as sent."""
    id: str | None = None
    from_file: bool = False
    """Whether it was a picture or a sound."""
    placement: Placement | None = None
    sound: Recording | None = None
    payload: bytes | None = None
    """The job, or the file that it wraps. None for made-up inputs."""
    document: Any = None
    """JSON that is no request for tensors, for the user's code."""
    read_by_code: frozenset[str] = frozenset()
    """The request parameters that the user's code has looked up."""


class Decoder:
    def __init__(
        self,
        signatures: Mapping[str, Signature],
        recipe: Recipe,
        limits: Limits,
        *,
        stateful: bool = False,
        for_code: bool = False,
    ) -> None:
        """`for_code`: the user's code prepares the inputs, so a job need not fit the model."""
        self._signatures, self._limit_bytes = signatures, limits["max_tensor_bytes"]
        self._for_code = for_code
        self.defaults = read_options(signatures)
        signature = self.defaults.signature
        self.picture = PictureInput(signature, recipe.picture, limits["max_picture_pixels"])
        self.windowing: Windowing | None = None
        if recipe.sound:
            takes = None if for_code else signature
            self.windowing = Windowing(recipe.sound, takes, stateful, self._limit_bytes)
        if for_code and recipe.fields:
            raise Rejected(Code.BAD_RECIPE, "the code has prepare, so [fields] has no use: drop it")
        self._fields = Fields(recipe.fields, signature) if recipe.fields else None
        if for_code and recipe.raw:
            frame = TensorSpec("input", "FP64", recipe.raw.shape or (-1,))
            signature = replace(signature, inputs=(frame,))
        self._raw = recipe.raw and RawInput(signature, recipe.raw)
        self._header = Header({}, None, self.defaults, [], 0)

    def decode(self, job: DecodedRequest, payload: bytes, properties: Properties) -> None:
        job.payload, last = payload, self._header
        if (
            len(payload) == last.job_bytes
            and payload.startswith(last.text)
            and properties == last.properties
        ):
            job.id, job.options = last.id, last.options
            job.inputs = {
                name: np.ndarray(shape, dtype, payload, at)
                for name, shape, dtype, at in last.places
            }
            return
        length, parameters, job.inputs = None, properties, {}
        if properties:
            parameters = dict(properties)
            length = _header_length(parameters.pop(HEADER_LENGTH, None), len(payload))
        if length:
            self._json(job, payload, length, properties, parameters)
        elif self._raw or length == 0:
            self._choose(job, parameters)
            self._bare(job, payload)
        elif _JSON_START.match(payload):
            self._json(job, payload, None, properties, parameters)
        elif payload.startswith(codecs.BOM_UTF8):
            self._json(job, payload[len(codecs.BOM_UTF8) :], None, properties, parameters)
        else:
            self._choose(job, parameters)
            self._file(job, from_base64(payload) or payload)

    def _choose(self, job: DecodedRequest, parameters: Properties) -> None:
        job.options = read_options(self._signatures, parameters) if parameters else self.defaults

    def _bare(self, job: DecodedRequest, payload: bytes) -> None:
        if self._for_code:
            job.inputs = {"input": self._raw.read(payload)} if self._raw else {}
            return
        spec = _only_input(job.options.signature, "bare numbers")
        raw = self._raw or RawInput(job.options.signature, None)
        job.inputs = {spec.name: tensors.fit(raw.read(payload), spec)}

    def _file(self, job: DecodedRequest, data: bytes) -> None:
        signature, job.payload, job.inputs = job.options.signature, data, {}
        if data.startswith(npy.MAGIC):
            tensors.check_size(len(data), self._limit_bytes)
            if self._for_code:
                job.inputs = {"input": npy.read_npy(data)}
            else:
                spec = _only_input(signature, "a .npy file")
                job.inputs = {spec.name: tensors.fit(npy.read_npy(data), spec)}
        elif data.startswith(b"PK\x03\x04"):
            job.inputs = npy.read_npz(
                data, self._limit_bytes, lambda names: self._for_code or specs_for(signature, names)
            )
            if not self._for_code:
                pairs = zip(specs_for(signature, [*job.inputs]), job.inputs.values(), strict=True)
                job.inputs = {spec.name: tensors.fit(array, spec) for spec, array in pairs}
        elif self.windowing and (kind := sound_format(data)):
            if signature is not self.defaults.signature:
                raise bad_input("only the default signature takes a sound")
            job.sound, job.from_file = SoundFile(data, kind), True
        elif self._for_code:
            job.from_file = True
        elif kind := picture_format(data):
            spec, job.from_file = _only_input(signature, "a picture"), True
            pixels, job.placement = self.picture.read(data, kind)
            job.inputs = {spec.name: tensors.fit(pixels, spec)}
        elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise bad_input("the job looks like UTF-16 text, and JSON must be sent as UTF-8")
        elif sound_format(data):
            raise bad_input(
                "this release takes no sound: a model that takes a waveform needs a recipe with "
                "[sound] and its rate, and any other needs its features as a tensor or from [code]"
            )
        else:
            raise bad_input(
                f"the job is {'of no known kind' if data else 'empty'}: send JSON, .npy, .npz, "
                "JPEG, PNG, BMP, WebP, WAV, FLAC, Ogg or MP3 for "
                f"{', '.join(map(described, signature.inputs))}"
            )

    def _json(
        self,
        job: DecodedRequest,
        payload: bytes,
        length: int | None,
        properties: Properties,
        parameters: Properties,
    ) -> None:
        at = length or self._end_of_json(payload)
        if at * _BYTES_PER_VALUE > self._limit_bytes:
            values_at_most = sum(payload.count(mark, 0, at) for mark in b",[{")
            tensors.check_size(values_at_most * _BYTES_PER_VALUE, self._limit_bytes)
        if at > _LARGE_JSON_BYTES:
            # orjson crashes if memory runs out. Its own buffer takes 12 bytes for each of the text.
            objects = sum(cost * payload.count(mark, 0, at) for mark, cost in _MARK_BYTES.items())
            tensors.require_memory(12 * at + objects)
        try:
            document = orjson.loads(payload[:at])
        except orjson.JSONDecodeError as error:
            raise bad_input(f"the job is not valid JSON: {error}") from None
        if type(document) is not dict or document.get("inputs") is None:
            document = self._other_json(job, document, parameters)
            if document is None:
                return
        if "id" in document:
            job.id = _job_id(document.pop("id"))
        entries = document["inputs"]
        if type(entries) is not list or set(map(type, entries)) - {dict}:
            raise bad_input("inputs must be a list of objects: {name, shape, datatype, data}")
        values = [entry.pop("data", None) for entry in entries]
        header = self._header
        if header.document != document or header.parameters != parameters:
            header = self._header = self._read_header(document, parameters)
        job.options = header.options
        if len(payload) - at != header.binary_bytes and (
            header.binary_bytes or payload[at:].strip()
        ):
            raise bad_input(
                f"{len(payload) - at} bytes follow the JSON, and its binary_data_size "
                f"values come to {header.binary_bytes}"
            )
        self._tensors(job, header, values, payload, at)
        if header.binary_bytes:
            header.text, header.id, header.properties = payload[:at], job.id, properties
            header.job_bytes = -1
            if job.inputs:
                header.remember_places(payload, job.inputs)

    def _other_json(
        self, job: DecodedRequest, document: Any, parameters: Properties
    ) -> dict[str, Any] | None:
        """The request for tensors that it stands for, or None once the job is decoded."""
        top: dict[str, Any] = document if type(document) is dict else {}
        if self._for_code or self._fields:
            # These keys may be a sensor's own, and mean something else.
            kept = {"id": (str, int), "parameters": (dict,), "instances": (list,)}
            top = {key: value for key, value in top.items() if type(value) in kept.get(key, ())}
        job.id = _job_id(top.get("id"))
        request = {key: value for key, value in top.items() if key not in ("id", "instances")}
        # TF Serving's name for the default is no name here, where the model has no signatures.
        if "instances" in top and top.get("signature_name") not in (None, "", "serving_default"):
            given = parameters_of(top.get("parameters"), "the job")
            request["parameters"] = {"signature": top["signature_name"]} | given
        rows = top.get("instances", document)
        if self._fields and (
            type(rows) is dict or (type(rows) is list and dict in map(type, rows[:1]))
        ):
            return request | {"inputs": self._fields.entries(rows)}
        if not self._for_code and "instances" in top:
            return request | {"inputs": from_instances(rows, self.defaults.signature)}
        if not self._for_code and type(document) is not dict:
            return {"inputs": [{"data": document}]}
        job.options = self._options(request, parameters)
        if self._for_code:
            job.document, data = document, None
            with contextlib.suppress(Rejected):
                data = file_in(document) if type(document) is dict else None
        elif (data := file_in(document)) is None:
            raise bad_input(
                'the job needs "inputs": [{name, shape, datatype, data}] for '
                f'{", ".join(map(described, job.options.signature.inputs))}, "instances", or '
                '"image" with a file in base64. To read a sensor\'s keys, list them in the '
                "recipe's [fields]"
            )
        if data is not None:
            self._file(job, data)
        return None

    def _tensors(
        self, job: DecodedRequest, header: Header, values: list[Any], payload: bytes, at: int
    ) -> None:
        for (spec, datatype, shape, size), data in zip(header.inputs, values, strict=True):
            if size is None or shape is None:
                if data is None:
                    raise bad_input(f"input {spec.name} has neither data nor a binary_data_size")
                array = tensors.from_json(data, datatype, shape, spec.name)
            elif datatype == "BYTES":
                array = tensors.from_bytes(payload[at : at + size], datatype, shape, spec.name)
            else:
                array = np.ndarray(shape, DTYPES[datatype], payload, at)
            at += size or 0
            is_one_string = datatype == "BYTES" and array.size == len(values) == 1
            if is_one_string and (spec.datatype != "BYTES" or self._for_code):
                return self._file(job, from_base64(array.item()) or array.item())
            job.inputs[spec.name] = tensors.fit(array, spec)
        return None

    def _end_of_json(self, payload: bytes) -> int:
        if payload.startswith(self._header.text):
            return len(self._header.text)
        if b"binary_data_size" in payload:
            depth = 0
            for token in islice(_STRING_OR_BRACE.finditer(payload), _MAX_HEADER_TOKENS):
                depth += (token[0] == b"{") - (token[0] == b"}")
                if depth <= 0:
                    return token.end()
        return len(payload)

    def _options(self, document: dict[str, Any], parameters: Properties) -> Options:
        return read_options(
            self._signatures,
            parameters,
            document.get("parameters"),
            document.get("outputs"),
            misplaced=document,
        )

    def _read_header(self, document: dict[str, Any], parameters: Properties) -> Header:
        options = self._options(document, parameters)
        signature = None if self._for_code else options.signature
        inputs = read_inputs(document["inputs"], signature, self._limit_bytes)
        binary_bytes = sum(entry.binary_bytes or 0 for entry in inputs)
        return Header(document, parameters, options, inputs, binary_bytes)


def _header_length(text: str | None, job_bytes: int) -> int | None:
    if text is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 12 and int(text) <= job_bytes):
        raise bad_input(f"{HEADER_LENGTH} must be from 0 to {job_bytes}, not {shown(text)}")
    return int(text)


def _job_id(value: Any) -> str | None:
    if value is None or value == "":
        return None
    if type(value) not in (str, int) or len(str(value)) > _MAX_ID:
        raise bad_input(f"id must be text of up to {_MAX_ID} characters, not {shown(value)}")
    return str(value)


def _only_input(signature: Signature, what: str) -> TensorSpec:
    if len(signature.inputs) != 1:
        raise bad_input(
            f"{what} can fill one input, and the model takes "
            f"{', '.join(map(described, signature.inputs)) or 'none'}: send JSON or .npz"
        )
    return signature.inputs[0]
