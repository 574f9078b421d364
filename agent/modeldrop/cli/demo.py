"""demo"""

import contextlib
import shlex
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from modeldrop import system
from modeldrop.cli.terminal import say, table, warn

if TYPE_CHECKING:
    from modeldrop.tools.demo.environment import Environment
    from modeldrop.tools.demo.stream import Tally


def demo(
    keep: Annotated[
        bool, Option("--keep", help="Stay up afterwards, and print commands to try.")
    ] = False,
) -> None:
    """See it all work here: a broker, a device, a swap under load and a forgery."""
    system.require_linux("the demo's device")
    from modeldrop.tools.demo import scenario
    from modeldrop.tools.demo.environment import DEVICE, set_up

    # However we are told to stop, the daemon must stop too.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with set_up() as env:
        say(f"A broker listens on {env.url}, and {DEVICE} trusts key {env.key_id}.")
        _show(scenario.run(env, say))
        if keep:
            scenario.copy_examples(env.folder)
            with contextlib.suppress(KeyboardInterrupt):
                _suggest(env)
                if status := env.daemon.wait():
                    warn(f"The daemon exited with {status}.")
                    raise Exit(1)


def _show(tally: "Tally") -> None:
    say("")
    table(
        ["version", "pictures", "read rightly"],
        [
            [version, count, f"{tally.right[version]} ({tally.right[version] / count:.0%})"]
            for version, count in tally.answered.items()
        ],
    )
    answered = tally.answered.total()
    say(f"\nSent {tally.sent}, answered {answered}, lost {tally.sent - answered}.", "bold")


def _suggest(env: "Environment") -> None:
    from modeldrop.tools.demo.broker import HOST
    from modeldrop.tools.demo.environment import DEVICE
    from modeldrop.tools.demo.scenario import MODEL, RECIPE

    programs, mosquitto = (
        shlex.quote(str(Path(sys.executable).parent)),
        f"-h {HOST} -p {env.port}",
    )
    commands = [
        f"cd {shlex.quote(str(env.folder))}",
        f'export PATH={programs}:"$PATH" MODELDROP_CONFIG={env.config.name}',
        "modeldrop status",
        f"modeldrop infer {MODEL} 7.png --device {DEVICE}",
        f"modeldrop rollback {MODEL} --key {env.key.name} --all",
        f"modeldrop push {MODEL}-v2.tflite --name {MODEL} --version v2 --recipe {RECIPE} "
        f"--key {env.key.name} --all",
    ]
    plain_mqtt = [
        f"mosquitto_sub {mosquitto} -t 'modeldrop/devices/+/results/#' -C 1 &",
        f"mosquitto_pub {mosquitto} -t modeldrop/devices/{DEVICE}/infer/{MODEL} -f 7.png",
    ]
    for title, lines in (
        ("In another terminal, try:", commands),
        ("Or with any MQTT client, such as those of mosquitto-clients:", plain_mqtt),
    ):
        say("\n  ".join([f"\n{title}\n", *lines]))
    say("\nCtrl-C stops the demo and deletes that folder.")
