"""Push a model, stream pictures, swap in a better one, and try a forgery."""

import asyncio
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from modeldrop.config.loading import load_config
from modeldrop.fleet.deploy.confirm import Outcome
from modeldrop.protocol.deployment import Deployment
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.topics import ALL
from modeldrop.tools.demo.digits import deck
from modeldrop.tools.demo.environment import DEVICE, Environment
from modeldrop.tools.demo.forgery import forge
from modeldrop.tools.demo.stream import Stream, Tally

MODEL = "digits"
RECIPE = "digits.toml"
_FILES = Path(__file__).parent
_PICTURES = 200


def run(env: Environment, say: Callable[[str], None]) -> Tally:
    """Raises if a job fails, or if the forgery is believed."""
    first = _push(env, "v1", say)
    say("Streaming pictures of digits.")
    with Stream(env.client, DEVICE, MODEL, deck(_PICTURES)) as stream:
        stream.let_run(_PICTURES)
        before = stream.tally.answered.total()
        second = _push(env, "v2", say)
        say(f"  Pictures answered during that push: {stream.tally.answered.total() - before}.")
        stream.let_run(_PICTURES // 2)

        say("Publishing a forged deployment, which would bring v1 back.")
        downgrade = Deployment(
            target=ALL,
            model=MODEL,
            sequence=second.sequence + 1,
            release=first.release,
            version=first.version,
        )
        event = asyncio.run(forge(load_config(env.config), downgrade, env.key_id))
        if event.event != "refused":
            raise Rejected(Code.CONFLICT, f"{event.device} believed a forged deployment")
        say(f"  {event.device} refused it ({event.code}): {event.detail}.")
        stream.let_run(_PICTURES // 2)
    serving = env.client.status()[DEVICE].models[MODEL].serving
    say(f"  It serves {serving.version if serving else 'nothing'}.")
    return stream.tally


def copy_examples(folder: Path) -> None:
    """Put the models, their recipe and a picture of each digit where a user can try them."""
    for path in [*_FILES.glob("*.tflite"), _FILES / RECIPE]:
        shutil.copy(path, folder)
    for label, picture in deck(10):
        (folder / f"{label}.png").write_bytes(picture)


def _push(env: Environment, version: str, say: Callable[[str], None]) -> Outcome:
    model = _FILES / f"{MODEL}-{version}.tflite"
    say(f"Signing and pushing {MODEL} {version} ({model.stat().st_size / 1024:.0f} KiB).")
    began = time.monotonic()
    outcome = env.client.push(
        model,
        key=env.key,
        to=ALL,
        name=MODEL,
        version=version,
        recipe=_FILES / RECIPE,
        probation=0,
    )
    for device in outcome.devices:
        say(f"  {device.device} serves it after {time.monotonic() - began:.1f} s: {device.detail}.")
    return outcome
