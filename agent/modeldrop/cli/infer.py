"""infer"""

from collections import deque
from concurrent.futures import Future
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, BadParameter, Exit, Option

from modeldrop.cli.options import Broker, Json, grouped
from modeldrop.cli.release_options import pairs
from modeldrop.cli.terminal import emit_json, say, warn
from modeldrop.fleet.inference.codec import Result
from modeldrop.protocol.errors import Code, ModeldropError
from modeldrop.protocol.text import printable

_IN_FLIGHT = 8


@grouped
def infer(
    *,
    name: Annotated[str, Argument(metavar="NAME", help="The model's name.")],
    files: Annotated[
        list[Path], Argument(metavar="FILE...", help="Pictures, WAV, .npy, .npz or JSON requests.")
    ],
    device: Annotated[str | None, Option(metavar="D", help="Ask this device.")] = None,
    group: Annotated[str | None, Option(metavar="G", help="Ask any member of this group.")] = None,
    parameter: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="A request parameter (MQTT 5).")
    ] = None,
    draw: Annotated[
        Path | None, Option(metavar="OUT.png", help="Draw the answer on the picture.")
    ] = None,
    timeout: Annotated[float, Option(min=0, metavar="SECONDS", help="For each job.")] = 30,
    broker: Broker,
    json: Json = False,
) -> None:
    """Send jobs and print their results."""
    if (device is None) == (group is None):
        raise BadParameter("give exactly one of --device and --group")
    if draw and len(files) > 1:
        raise BadParameter("it draws on one picture", param_hint="--draw")
    if draw and draw.exists() and files[0].exists() and draw.samefile(files[0]):
        raise BadParameter("it would overwrite the picture", param_hint="--draw")
    options: dict[str, Any] = {"device": device, "group": group, "timeout": timeout}
    options["parameters"] = pairs(parameter, "--parameter")
    waiting, sent, failed = deque(files), deque[tuple[Path, Future[Result]]](), False
    with broker.client() as client:
        while waiting or sent:
            while waiting and len(sent) < _IN_FLIGHT:
                path, future = waiting.popleft(), Future[Result]()
                try:
                    future = client.submit(name, path, **options)
                except ModeldropError as error:
                    future.set_exception(error)
                sent.append((path, future))
            failed |= not _show(*sent.popleft(), draw, json)
    raise Exit(1 if failed else 0)


def _show(path: Path, future: Future[Result], draw: Path | None, json: bool) -> bool:
    try:
        result = future.result()
    except ModeldropError as error:
        if error.code in (Code.BROKER_UNREACHABLE, Code.BROKER_REFUSED):
            raise
        if json:
            emit_json({"file": str(path), "code": error.code, "error": error.message})
        warn(printable(f"{path}: error ({error.code}): {error}"))
        return False
    if json:
        emit_json({"file": str(path), **_as_json(result)})
    else:
        where, took = result.parameters.get("device"), result.parameters.get("infer_ms")
        say(printable(f"{path}: {result.model_name} {result.model_version} on {where}, {took} ms"))
        for line in map(_prediction, result.predictions):
            say(f"  {printable(line)}")
        if "predictions" not in result.response:
            for name, array in result.outputs.items():
                values = np.array2string(array.ravel(), 10_000, threshold=16, edgeitems=6)
                say(printable(f"  {name} {array.dtype} {list(array.shape)}: {values}"))
        elif not result.predictions:
            say("  nothing found")
    if draw:
        from modeldrop.fleet.inference import drawing

        drawing.draw(path, result.response, draw)
    return True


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

    def short(value: Any) -> str:
        if isinstance(value, dict):
            return " ".join(f"{key} {short(inner)}" for key, inner in value.items())
        return f"{value:.3f}" if isinstance(value, float) else f"{value!s:.80}"

    label = prediction.get("label") or prediction.get("index", "")
    rest = {k: v for k, v in prediction.items() if k not in ("label", "index", "score")}
    return f"{short(prediction.get('score', ''))}  {label}  {short(rest)}".strip()
