"""Prints and draws the results of `infer` and `predict`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, BadParameter, Option

from modeldrop.cli.terminal import emit_json, print_error, say, warn
from modeldrop.fleet.inference.codec import Result
from modeldrop.fleet.inference.files import VIDEOS
from modeldrop.protocol.errors import ModeldropError
from modeldrop.protocol.redaction import redacted
from modeldrop.protocol.text import printable

Files = Annotated[
    list[Path],
    Argument(metavar="FILE...", help="Pictures, sounds, .npy, .npz, JSON, or folders of them."),
]
Draw = Annotated[
    Path | None,
    Option(metavar="OUT", help="Draw the answer into this picture, or each into this folder."),
]


class Printer:
    def __init__(self, paths: Sequence[Path], draw: Path | None, json: bool) -> None:
        self.failed = False
        self._json, self.drawings = json, _drawings(paths, draw) if draw else {}

    def error(self, path: Path, error: ModeldropError) -> None:
        self.failed = True
        if self._json:
            file, message = redacted(str(path)), redacted(error.message)
            emit_json({"file": file, "code": error.code, "error": message})
        print_error(f"{path}: error ({error.code}): {error}")

    def result(self, path: Path, result: Result, position: Mapping[str, Any] = {}) -> None:
        if self._json:
            emit_json({"file": str(path), **position, **_as_json(result)})
        else:
            where, took = result.parameters.get("device"), result.parameters.get("infer_ms")
            name = f"{path} {_short(dict(position))}".rstrip()
            say(
                printable(
                    f"{name}: {result.model_name} {result.model_version} on {where}, {took} ms"
                )
            )
            for line in _lines(result):
                say(f"  {printable(line)}")
        if ignored := result.parameters.get("ignored"):
            warn(printable(f"{path}: ignored parameters: {_short(ignored)}"))
        if out := self.drawings.get(path):
            from modeldrop.fleet.inference import drawing

            drawing.draw(path, result.response, out)


def _drawings(paths: Sequence[Path], draw: Path) -> dict[Path, Path]:
    """Where each picture's drawing goes. Pictures of the same name get a number."""
    if draw.suffix and not draw.is_dir():
        if len(paths) > 1:
            raise BadParameter(
                "it draws on one picture, unless it is a folder", param_hint="--draw"
            )
        outs = {paths[0]: draw}
    else:
        outs, used = {}, set[str]()
        for number, path in enumerate(paths, 1):
            name = f"{path.stem}-{number}" if path.stem.casefold() in used else path.stem
            used.add(name.casefold())
            outs[path] = draw / f"{name}.{'mp4' if path.suffix.lower() in VIDEOS else 'png'}"
    inputs = {_identity(path) for path in paths if path.exists()}
    if any(out.exists() and _identity(out) in inputs for out in outs.values()):
        raise BadParameter("it would overwrite the picture", param_hint="--draw")
    if not draw.suffix:
        draw.mkdir(parents=True, exist_ok=True)
    return outs


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _lines(result: Result) -> list[str]:
    response, lines = result.response, list(map(_prediction, result.predictions))
    if "predictions" not in response:
        for name, array in result.outputs.items():
            values = np.array2string(array.ravel(), 10_000, threshold=16, edgeitems=6)
            lines.append(f"{name} {array.dtype} {list(array.shape)}: {values}")
        return lines
    extras = (key for key in ("embedding", "embeddings", "details") if key in response)
    lines += [f"{key}: {_short(response[key])}" for key in extras]
    return (lines or ["nothing found"]) + _timeline(response.get("segments"))


def _timeline(segments: Any) -> list[str]:
    """A line for each run of segments with the same best class, with its highest score."""
    runs: list[list[Any]] = []
    try:
        for segment in segments if len(segments) > 1 else ():
            best = (segment["predictions"] or [{}])[0]
            label, score = best.get("label") or best.get("index", "-"), best.get("score") or 0
            if not runs or runs[-1][3] != label:
                runs.append([segment["start"], None, score, label])
            runs[-1][1:3] = segment["end"], max(runs[-1][2], score)
        return ["{:.2f} to {:.2f} s  {:.3f}  {}".format(*run) for run in runs]
    except (TypeError, LookupError, ValueError, AttributeError):  # A device may send anything.
        return []


def _short(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{key} {_short(inner)}" for key, inner in value.items())
    if isinstance(value, list):
        more = f", and {len(value) - 6} more" if len(value) > 6 else ""
        return ", ".join(map(_short, value[:6])) + more
    return f"{value:.3f}" if isinstance(value, float) else f"{value!s:.80}"


def _as_json(result: Result) -> dict[str, Any]:
    """A binary result's tensors are not in its JSON, so they are put there."""
    outputs = []
    for output in result.response["outputs"]:
        if "data" not in output:
            values = result.outputs[output["name"]].ravel().tolist()
            data = [v.decode(errors="replace") if isinstance(v, bytes) else v for v in values]
            kept = {k: v for k, v in output["parameters"].items() if k != "binary_data_size"}
            output = output | {"data": data, "parameters": kept}
        outputs.append(output)
    return result.response | {"outputs": outputs}


def _prediction(prediction: Any) -> str:
    if not isinstance(prediction, dict):
        return str(prediction)
    label, score = prediction.get("label") or prediction.get("index"), prediction.get("score")
    rest = {k: v for k, v in prediction.items() if k not in ("label", "index", "score")}
    for key in rest.keys() & {"keypoints", "mask", "corners"}:
        # --json has them, and --draw shows them.
        rest[key] = f"({len(rest[key])})" if isinstance(rest[key], list) else "(PNG)"
    if isinstance(then := rest.get("then"), dict):
        ranked = then.get("predictions")
        best = _prediction(ranked[0]) if isinstance(ranked, list) and ranked else "nothing found"
        said = f"error ({then['code']}): {then.get('error')}" if "code" in then else best
        name = f"{then.get('model_name')} {then.get('model_version', '')}".rstrip()
        return (
            f"{_prediction({k: v for k, v in prediction.items() if k != 'then'})}  > {name}: {said}"
        )
    parts = (score is not None and _short(score), label is not None and str(label), _short(rest))
    return "  ".join(part for part in parts if part)
