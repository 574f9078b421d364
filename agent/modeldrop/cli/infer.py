"""infer"""

from collections import deque
from concurrent.futures import Future
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option

from modeldrop.cli.answers import Draw, Files, Printer
from modeldrop.cli.options import Broker, Json, grouped
from modeldrop.cli.progress import counting
from modeldrop.cli.release_options import pairs
from modeldrop.fleet.inference.codec import Result
from modeldrop.fleet.inference.files import expand
from modeldrop.protocol.errors import Code, ModeldropError

_IN_FLIGHT = 8


@grouped
def infer(
    *,
    name: Annotated[str, Argument(metavar="NAME", help="The model's name.")],
    files: Files,
    device: Annotated[str | None, Option(metavar="D", help="Ask this device.")] = None,
    group: Annotated[str | None, Option(metavar="G", help="Ask any member of this group.")] = None,
    parameter: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="A request parameter (MQTT 5).")
    ] = None,
    draw: Draw = None,
    timeout: Annotated[float, Option(min=0, metavar="SECONDS", help="For each job.")] = 30,
    broker: Broker,
    json: Json = False,
) -> None:
    """Send jobs and print their results."""
    if (device is None) == (group is None):
        raise BadParameter("give exactly one of --device and --group")
    paths = expand(files)
    printer = Printer(paths, draw, json)
    options: dict[str, Any] = {"device": device, "group": group, "timeout": timeout}
    options["parameters"] = pairs(parameter, "--parameter")
    waiting, sent = deque(paths), deque[tuple[Path, Future[Result]]]()
    with broker.client() as client, counting(len(paths)) as advance:
        while waiting or sent:
            while waiting and len(sent) < _IN_FLIGHT:
                path, future = waiting.popleft(), Future[Result]()
                try:
                    future = client.submit(name, path, **options)
                except ModeldropError as error:
                    future.set_exception(error)
                sent.append((path, future))
            _show(*sent.popleft(), printer)
            advance()
    raise Exit(1 if printer.failed else 0)


def _show(path: Path, future: Future[Result], printer: Printer) -> None:
    try:
        result = future.result()
    except ModeldropError as error:
        if error.code in (Code.BROKER_UNREACHABLE, Code.BROKER_REFUSED):
            raise
        printer.error(path, error)
    else:
        printer.result(path, result)
