"""eval"""

import asyncio
import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option

from modeldrop.cli.options import Json, grouped
from modeldrop.cli.progress import counting, show_note
from modeldrop.cli.release_options import Preparation
from modeldrop.cli.terminal import emit_json, print_error, say, table
from modeldrop.fleet.local.datasets import read_dataset
from modeldrop.fleet.local.evaluation import evaluate
from modeldrop.fleet.local.model import local_model
from modeldrop.fleet.progress import Notice
from modeldrop.fleet.release.build import ReleaseInputs
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.text import printable

_MAX_CONFUSIONS = 10


@grouped
def eval_(
    *,
    model: Annotated[Path, Argument(metavar="MODEL", help="As for push.")],
    data: Annotated[
        Path,
        Argument(metavar="DATA", help="A folder for each class, a YOLO data set, or a COCO file."),
    ],
    against: Annotated[
        Path | None, Option(metavar="MODEL", help="Also list the files on which this one differs.")
    ] = None,
    against_recipe: Annotated[
        Path | None, Option(metavar="FILE", help="Its recipe, in place of the release options.")
    ] = None,
    pictures: Annotated[
        Path | None, Option(metavar="DIR", help="Where a COCO file's pictures are.")
    ] = None,
    preparation: Preparation,
    json: Json = False,
) -> None:
    """Measure a model's accuracy here, with no broker or key. Exits 1 if a file fails."""
    if against_recipe and not against:
        raise BadParameter("it goes with --against", param_hint="--against-recipe")
    if not data.exists():
        raise Rejected(Code.NOT_FOUND, f"there is no file or folder {data}")
    models = [ReleaseInputs([model], **preparation.arguments())]
    if against:
        own = ReleaseInputs([against], recipe=against_recipe)
        models.append(own if against_recipe else replace(models[0], models=[against]))
    report = asyncio.run(_evaluate(models, data, pictures))
    errors = report["errors"] + report.get("against", {}).get("errors", [])
    for each in errors:
        print_error("{file}: error ({code}): {error}".format(**each))
    if json:
        emit_json(report)
    else:
        _show(model, report)
        if against:
            say("")
            _show(against, report["against"])
            _show_differences(report)
    raise Exit(1 if errors else 0)


async def _evaluate(
    releases: list[ReleaseInputs], path: Path, pictures: Path | None
) -> dict[str, Any]:
    async with contextlib.AsyncExitStack() as stack:
        first, *other = [
            await stack.enter_async_context(local_model(r, show_note)) for r in releases
        ]
        poses = first.recipe.get("detection", {}).get("head") == "yolo-pose"
        data = read_dataset(path, pictures, keypoints=poses)
        with counting(len(data.files)) as advance:
            return await evaluate(
                data,
                first,
                other[0] if other else None,
                lambda text: show_note(Notice("note", text)),
                advance,
            )


def _show(model: Path, report: dict[str, Any]) -> None:
    figures = {"accuracy": "accuracy", "map": "mAP", "map50": "mAP50", "map75": "mAP75"}
    said = [f", {title} {report[key]:.4f}" for key, title in figures.items() if key in report]
    say(printable(f"{model}: {report['files']} files{''.join(said)}"))
    if classes := report.get("classes"):
        rows = ([f"{v:.4f}" if isinstance(v, float) else v for v in c.values()] for c in classes)
        table(list(classes[0]), rows)
    confusions = report.get("confusions", [])
    for each in confusions[:_MAX_CONFUSIONS]:
        say(
            printable(f"{each['files']} of {each['truth']} taken for {each['answer'] or 'nothing'}")
        )
    if len(confusions) > _MAX_CONFUSIONS:
        say(f"and {len(confusions) - _MAX_CONFUSIONS} rarer confusions, which --json lists")


def _show_differences(report: dict[str, Any]) -> None:
    def best(predictions: list[dict[str, Any]]) -> str:
        shown = (f"{p['label'] or p['index']} {p['score'] or 0:.2f}" for p in predictions[:3])
        return ", ".join(shown) or "-"

    differences = report["differences"]
    say(f"\nThey differ on {len(differences)} of {report['files']} files.")
    if differences:
        rows = ([d["file"], best(d["predictions"]), best(d["against"])] for d in differences)
        table(["file", "model", "against"], rows)
