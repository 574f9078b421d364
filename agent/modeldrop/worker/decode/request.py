"""Turns a job's bytes into the inputs of a model."""

import codecs
import math
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import orjson

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.recipe import Recipe
from modeldrop.runtimes.base import DTYPES, Array, Signature, TensorSpec
from modeldrop.worker import tensors
from modeldrop.worker.decode import npy
from modeldrop.worker.decode.audio import SoundInput, is_wav
from modeldrop.worker.decode.image import PictureInput, Placement, picture_format
from modeldrop.worker.decode.parameters import Options, parameters_of, read_options
from modeldrop.worker.decode.raw import RawInput
from modeldrop.worker.ipc import HEADER_LENGTH, Limits
from modeldrop.worker.tensors import Shape, bad_input, described, shown
from modeldrop.worker.wrapping import from_base64, wrapped_file

_MAX_ID = 256
_MAX_HEADER_TOKENS = 100_000
# Roughly what a parsed JSON value costs: its object, its place in a list, and the parser's node.
_BYTES_PER_VALUE = 64
_JSON_START = re.compile(rb"\s*[{\[]")
_STRING_OR_BRACE = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[{}]', re.DOTALL)


class DecodedRequest:
    """Filled in as decoding goes, so that a failure can still name the job."""

    options: Options
    inputs: dict[str, Array]
    id: str | None = None
    from_file: bool = False
    """Whether it was a picture or a sound."""
    placement: Placement | None = None
    header_bytes: int | None = None
    """The length of a request's JSON, where tensors follow it."""


class _Input(NamedTuple):
    spec: TensorSpec
    datatype: str
    shape: Shape | None
    binary_bytes: int | None


class _Header(NamedTuple):
    """A request without its id and values: what most jobs share with the one before."""

    document: dict[str, Any]
    properties: Mapping[str, str] | None
    options: Options
    inputs: list[_Input]
    binary_bytes: int


class _Layout(NamedTuple):
    """A binary request whose tensors needed no conversion. The next one is usually its like."""

    text: bytes
    job_bytes: int
    properties: Mapping[str, str] | None
    id: str | None
    options: Options
    places: list[tuple[str, Shape, np.dtype[Any], int]]


def _layout_of(
    job: DecodedRequest, payload: bytes, properties: Mapping[str, str] | None
) -> _Layout | None:
    """`job.inputs` are in the order of their bytes."""
    if job.header_bytes is None or {id(a.base) for a in job.inputs.values()} != {id(payload)}:
        return None
    places, at = [], job.header_bytes
    for name, array in job.inputs.items():
        places.append((name, array.shape, array.dtype, at))
        at += array.nbytes
    text = payload[: job.header_bytes]
    return _Layout(text, len(payload), properties, job.id, job.options, places)


class Decoder:
    def __init__(self, signatures: Mapping[str, Signature], recipe: Recipe, limits: Limits) -> None:
        self._signatures, self._limit_bytes = signatures, limits["max_tensor_bytes"]
        self.defaults = read_options(signatures)
        signature = self.defaults.signature
        self.picture = PictureInput(signature, recipe.picture, limits["max_picture_pixels"])
        self._sound = SoundInput(signature, recipe.sound, self._limit_bytes)
        self._raw = recipe.raw and RawInput(signature, recipe.raw)
        self._header: _Header | None = None
        self._header_text = b"{}"
        self._layout: _Layout | None = None

    def decode(
        self, job: DecodedRequest, payload: bytes, properties: Mapping[str, str] | None
    ) -> None:
        known = self._layout
        if (
            known
            and len(payload) == known.job_bytes
            and payload.startswith(known.text)
            and properties == known.properties
        ):
            job.id, job.options = known.id, known.options
            job.inputs = {
                name: np.ndarray(shape, dtype, payload, at)
                for name, shape, dtype, at in known.places
            }
            return
        self._decode(job, payload, properties)
        self._layout = _layout_of(job, payload, properties)

    def _decode(
        self, job: DecodedRequest, payload: bytes, properties: Mapping[str, str] | None
    ) -> None:
        length = None
        if properties:
            properties = dict(properties)
            length = _header_length(properties.pop(HEADER_LENGTH, None), len(payload))
        if length:
            self._request(job, payload, length, properties)
        elif self._raw or length == 0:
            self._choose(job, properties)
            self._bare(job, payload)
        elif _JSON_START.match(payload):
            self._request(job, payload, None, properties)
        elif payload.startswith(codecs.BOM_UTF8):
            self._request(job, payload[len(codecs.BOM_UTF8) :], None, properties)
        else:
            self._choose(job, properties)
            self._file(job, from_base64(payload) or payload)

    def _choose(self, job: DecodedRequest, properties: Mapping[str, str] | None) -> None:
        job.options = read_options(self._signatures, properties) if properties else self.defaults

    def _bare(self, job: DecodedRequest, payload: bytes) -> None:
        spec = _only_input(job.options.signature, "bare numbers")
        raw = self._raw or RawInput(job.options.signature, None)
        job.inputs = {spec.name: tensors.fit(raw.read(payload), spec)}

    def _file(self, job: DecodedRequest, data: bytes) -> None:
        signature = job.options.signature
        if data.startswith(npy.MAGIC):
            spec = _only_input(signature, "a .npy file")
            tensors.check_size(len(data), self._limit_bytes)
            job.inputs = {spec.name: tensors.fit(npy.read_npy(data), spec)}
        elif data.startswith(b"PK\x03\x04"):
            arrays = npy.read_npz(data, self._limit_bytes, lambda names: _specs(signature, names))
            pairs = zip(_specs(signature, list(arrays)), arrays.values(), strict=True)
            job.inputs = {spec.name: tensors.fit(array, spec) for spec, array in pairs}
        elif kind := picture_format(data):
            spec, job.from_file = _only_input(signature, "a picture"), True
            pixels, job.placement = self.picture.read(data, kind)
            job.inputs = {spec.name: tensors.fit(pixels, spec)}
        elif is_wav(data):
            spec, job.from_file = _only_input(signature, "a sound"), True
            job.inputs = {spec.name: tensors.fit(self._sound.read(data), spec)}
        elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise bad_input("the job looks like UTF-16 text, and JSON must be sent as UTF-8")
        else:
            raise bad_input(
                f"the job is {'of no known kind' if data else 'empty'}: send JSON, .npy, .npz, "
                f"JPEG, PNG, BMP, WebP or WAV for {', '.join(map(described, signature.inputs))}"
            )

    def _request(
        self,
        job: DecodedRequest,
        payload: bytes,
        length: int | None,
        properties: Mapping[str, str] | None,
    ) -> None:
        at = length or self._end_of_json(payload)
        if at * _BYTES_PER_VALUE > self._limit_bytes:
            values_at_most = sum(payload.count(mark, 0, at) for mark in b",[{")
            tensors.check_size(values_at_most * _BYTES_PER_VALUE, self._limit_bytes)
        try:
            document = orjson.loads(payload[:at])
        except orjson.JSONDecodeError as error:
            raise bad_input(f"the job is not valid JSON: {error}") from None
        if type(document) is not dict:
            document = {"inputs": [{"data": document}]}
        if "id" in document:
            job.id = _job_id(document.pop("id"))
        entries = document.get("inputs")
        if entries is None:
            job.options = read_options(
                self._signatures, properties, document.get("parameters"), document.get("outputs")
            )
            return self._file(job, wrapped_file(document, job.options.signature))
        if type(entries) is not list or set(map(type, entries)) - {dict}:
            raise bad_input("inputs must be a list of objects: {name, shape, datatype, data}")
        values = [entry.pop("data", None) for entry in entries]
        header = self._header
        if header is None or header.document != document or header.properties != properties:
            header = self._header = self._read_header(document, properties)
        job.options = header.options
        if len(payload) - at != header.binary_bytes and (
            header.binary_bytes or payload[at:].strip()
        ):
            raise bad_input(
                f"{len(payload) - at} bytes follow the JSON, and its binary_data_size "
                f"values come to {header.binary_bytes}"
            )
        job.inputs, job.header_bytes = {}, at if header.binary_bytes else None
        for (spec, datatype, shape, size), data in zip(header.inputs, values, strict=True):
            if size is None or shape is None:
                if data is None:
                    raise bad_input(f"input {spec.name} has neither data nor a binary_data_size")
                array = tensors.from_json(data, datatype, shape, spec.name)
            elif datatype == "BYTES":
                array = tensors.unpack_strings(payload[at : at + size], shape, spec.name)
            else:
                array = np.ndarray(shape, DTYPES[datatype], payload, at)
            at += size or 0
            if datatype == "BYTES" != spec.datatype and array.size == len(values) == 1:
                item = array.item()
                return self._file(job, from_base64(item) or item)
            job.inputs[spec.name] = tensors.fit(array, spec)
        return None

    def _end_of_json(self, payload: bytes) -> int:
        if payload.startswith(self._header_text):
            return len(self._header_text)
        if b"binary_data_size" in payload:
            depth = 0
            for token in islice(_STRING_OR_BRACE.finditer(payload), _MAX_HEADER_TOKENS):
                depth += (token[0] == b"{") - (token[0] == b"}")
                if depth <= 0:
                    if token.end() < 4096:
                        self._header_text = payload[: token.end()]
                    return token.end()
        return len(payload)

    def _read_header(
        self, document: dict[str, Any], properties: Mapping[str, str] | None
    ) -> _Header:
        options = read_options(
            self._signatures, properties, document.get("parameters"), document.get("outputs")
        )
        entries, takes = document["inputs"], options.signature.inputs
        names = [entry.get("name") for entry in entries]
        # A file in a string is not the model's tensor, so it may go by any name.
        if len(entries) == len(takes) == 1 and entries[0].get("datatype") == "BYTES":
            names = names if takes[0].datatype == "BYTES" else [None]
        inputs = list(map(_read_input, entries, _specs(options.signature, names)))
        tensors.check_size(
            sum(math.prod(i.shape or ()) * DTYPES[i.spec.datatype].itemsize for i in inputs),
            self._limit_bytes,
        )
        binary_bytes = sum(entry.binary_bytes or 0 for entry in inputs)
        return _Header(document, properties, options, inputs, binary_bytes)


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


def _specs(signature: Signature, names: Sequence[Any]) -> list[TensorSpec]:
    """The inputs in the job's order. A single one needs no name; `arr_0` is numpy's lack of one."""
    specs = {spec.name: spec for spec in signature.inputs}
    if len(names) == len(specs) == 1 and names[0] in (None, "arr_0"):
        return list(signature.inputs)
    takes = ", ".join(map(described, signature.inputs))
    for position, name in enumerate(names):
        if not isinstance(name, str) or name not in specs:
            raise bad_input(f"the model has no input {shown(name)}: it takes {takes}")
        if name in names[:position]:
            raise bad_input(f"input {name} is given twice")
    if missing := [name for name in specs if name not in names]:
        raise bad_input(f"input {missing[0]} is missing: the model takes {takes}")
    return [specs[name] for name in names]


def _read_input(entry: dict[str, Any], spec: TensorSpec) -> _Input:
    name, shape = spec.name, entry.get("shape")
    datatype = entry.get("datatype", None if spec.scale else spec.datatype)
    if datatype is None:
        raise bad_input(
            f"input {name} is quantised, so the job must give its datatype: "
            f"{spec.datatype} for the stored numbers, or FP32 for real ones"
        )
    if not isinstance(datatype, str) or datatype not in DTYPES:
        raise bad_input(f"input {described(spec)} has the unknown datatype {shown(datatype)}")
    if shape is not None:
        listed = type(shape) is list and len(shape) <= tensors.MAX_RANK
        if not listed or not all(
            type(size) in (int, float) and size % 1 == 0 < size for size in shape
        ):
            raise bad_input(
                f"the shape of input {described(spec)} must be a list of up to "
                f"{tensors.MAX_RANK} whole numbers above 0"
            )
        shape = tuple(map(int, shape))
        if max(shape, default=0) >= 2**31:
            raise Rejected(Code.TOO_LARGE, f"input {described(spec)} has a size of 2**31 or more")
    size = parameters_of(entry.get("parameters"), f"input {name}").get("binary_data_size")
    if size is not None:
        if shape is None or type(size) is not int or size < 0:
            raise bad_input(f"input {name} needs a shape and a whole number as binary_data_size")
        needed = math.prod(shape) * DTYPES[datatype].itemsize
        if datatype != "BYTES" and size != needed:
            raise bad_input(
                f"input {name} has a binary_data_size of {size}, and {datatype} {list(shape)} "
                f"needs {needed}"
            )
    return _Input(spec, datatype, shape, size)
