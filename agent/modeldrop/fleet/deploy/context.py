"""What every deploying command works with: the fleet's view, a key, a target and a model."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from modeldrop.config.settings import Config
from modeldrop.fleet.broker.connection import connect
from modeldrop.fleet.broker.view import View, watch
from modeldrop.fleet.deploy.draft import DeploymentBuilder
from modeldrop.fleet.deploy.signer import Signer
from modeldrop.fleet.progress import Notice, Notify
from modeldrop.protocol.deployment import SERVE, Claim, newest_by_target
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.topics import check_name, check_target


@dataclass(frozen=True)
class DeployContext:
    """Make one with `open_context`."""

    view: View
    signer: Signer
    target: str
    model: str
    notify: Notify

    def claims(self) -> dict[str, Claim]:
        """The model's verified deployments, by target."""
        return newest_by_target(self.view.claims(self.model, self.signer.trusted))

    def builder(self) -> DeploymentBuilder:
        return DeploymentBuilder.read(self.view, self.signer, self.target, self.model)

    def wanted(self) -> Claim:
        """The deployment that gives the target a release. Raises if there is none."""
        current = self.builder().current
        if current is None or current.deployment.action != SERVE:
            others = len(self.view.desired.get(self.model, ())) > len(self.claims())
            hint = " that this key signed (name other keys with --trust)" if others else ""
            raise Rejected(Code.NOT_FOUND, f"{self.target} has no release of {self.model}{hint}")
        return current

    def note(self, text: str) -> None:
        self.notify(Notice("note", text))


def rollback_command(model: str, target: str) -> str:
    kind, _, name = target.partition("/")
    return f"modeldrop rollback {model} " + (f"--{kind[:-1]} {name}" if name else "--all")


@contextlib.asynccontextmanager
async def open_context(
    config: Config, signer: Signer, target: str, model: str, notify: Notify, *, wide: bool = False
) -> AsyncIterator[DeployContext]:
    """With `wide`, the view has every device even if the target is only one."""
    kind, _, name = check_target(target).partition("/")
    check_name(model, "model")
    only = name if kind == "devices" and not wide else None
    async with (
        connect(config) as connection,
        watch(connection, device=only, model=model, target=target) as view,
    ):
        ctx, devices = DeployContext(view, signer, target, model, notify), view.addressed(target)
        if view.problem:
            ctx.note(view.problem)
        elif devices and not any(d.status and signer.id in d.status.keys for d in devices):
            raise Rejected(
                Code.UNTRUSTED_KEY,
                f"none of the {len(devices)} device(s) of {target} trusts key {signer.id}, "
                "so nothing was published",
            )
        elif not any(device.state == "online" for device in devices):
            ctx.note(f"no device of {target} is online")
        yield ctx
