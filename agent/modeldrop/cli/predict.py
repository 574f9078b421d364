"""predict"""

import asyncio
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from modeldrop.cli.answers import Draw, Files, Printer
from modeldrop.cli.options import Json, grouped
from modeldrop.cli.progress import counting, show_note
from modeldrop.cli.release_options import Preparation, pairs
from modeldrop.fleet.inference.files import VIDEOS, expand, items_in
from modeldrop.fleet.local.model import LocalModel, local_model
from modeldrop.fleet.release.build import ReleaseInputs
from modeldrop.protocol.errors import Code, ModeldropError, Unavailable


@grouped
def predict(
    *,
    model: Annotated[Path, Argument(metavar="MODEL", help="As for push.")],
    files: Files,
    parameter: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="A request parameter, such as top_k=1.")
    ] = None,
    draw: Draw = None,
    preparation: Preparation,
    json: Json = False,
) -> None:
    """Answer here as a device would, with no broker or key."""
    inputs, paths = ReleaseInputs([model], **preparation.arguments()), expand(files)
    printer = Printer(paths, draw, json)
    asyncio.run(_predict(inputs, paths, pairs(parameter, "--parameter"), printer))
    raise Exit(1 if printer.failed else 0)


async def _predict(
    inputs: ReleaseInputs, paths: list[Path], parameters: dict[str, str], printer: Printer
) -> None:
    async with local_model(inputs, show_note) as model:
        with counting(len(paths)) as advance:
            for path in paths:
                try:
                    if path.suffix.lower() in VIDEOS:
                        await _predict_video(model, path, parameters, printer)
                    else:
                        for item in items_in(path):
                            result = await model.answer(path.name, item.payload, parameters)
                            printer.result(path, result, item.position)
                except ModeldropError as error:
                    printer.error(path, error)
                advance()


async def _predict_video(
    model: LocalModel, path: Path, parameters: dict[str, str], printer: Printer
) -> None:
    try:
        from modeldrop.fleet.inference import video
    except ImportError:
        why = "a video needs PyAV: install modeldrop with its `camera` extra"
        raise Unavailable(Code.RUNTIME_MISSING, why) from None
    with video.Drawing(printer.drawings.pop(path, None)) as drawing:
        for item in video.frames_in(path):
            result = await model.answer(path.name, item.payload, parameters)
            printer.result(path, result, item.position)
            drawing.add(item, result.response)
