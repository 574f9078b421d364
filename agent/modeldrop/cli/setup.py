"""enroll, doctor"""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from rich.text import Text
from typer import BadParameter, Exit, Option

from modeldrop import aio, system
from modeldrop.cli import terminal
from modeldrop.cli.options import (
    Admin,
    Broker,
    Device,
    Groups,
    Json,
    Secrets,
    Signing,
    Streams,
    Trust,
    UpdateGroups,
    grouped,
)
from modeldrop.config.identity import identify
from modeldrop.config.loading import load_config
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.text import printable
from modeldrop.tools import installation
from modeldrop.tools.doctor.findings import Finding, from_json, warning

_STYLES = {"ok": "green", "unproved": "cyan", "warning": "yellow", "failed": "bold red"}


@grouped
def enroll(
    *,
    broker: Broker,
    trust: Trust = None,
    admin: Admin = None,
    trust_version: Annotated[
        int | None, Option(metavar="N", help="The version of the fleet's keys to start from.")
    ] = None,
    admin_threshold: Annotated[
        int | None, Option(metavar="N", help="How many admins must sign. [default: 1]")
    ] = None,
    secret: Secrets = None,
    credential: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="A password or certificate that `configure` may name later."),
    ] = None,
    group: Groups = None,
    update_group: UpdateGroups = None,
    device: Device = None,
    stream: Streams = None,
    cert_file: Annotated[
        Path | None, Option(metavar="FILE", help="This device's certificate, for the broker.")
    ] = None,
    cert_key_file: Annotated[Path | None, Option(metavar="FILE", help="Its private key.")] = None,
    root: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            exists=True,
            file_okay=False,
            help="Write into this system image; start nothing.",
        ),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Go ahead without asking the broker whether it would work.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Make this board a device: write its config, check it and start the service."""
    system.require_linux("enrolling a device")
    from modeldrop.config.stored_settings import stored_settings
    from modeldrop.tools.doctor.broker import check_brokers
    from modeldrop.tools.enroll import check_system, prepare, start

    if root is None:
        check_system()
    path = (root or Path("/")).absolute() / installation.CONFIG.relative_to("/")
    flags = {name: value for name, value in vars(broker).items() if name != "config"}
    flags |= {"trust": trust, "groups": group, "device": device, "streams": stream}
    flags |= {"cert_file": cert_file, "cert_key_file": cert_key_file}
    flags |= {"admin": admin, "admin_threshold": admin_threshold, "secret": secret}
    flags |= {"update_groups": update_group, "trust_version": trust_version}
    enrolment = prepare(path, broker.config or _config_from_environment(), flags, credential or ())
    config = enrolment.config
    state_dir = config.state_dir or path.parents[2] / installation.STATE_DIR.relative_to("/")
    name = config.device or identify(state_dir).device

    in_effect = stored_settings(config, state_dir)
    findings = [] if force else aio.run(check_brokers(in_effect, name, measure=False))
    for setting, value in flags.items():
        if value and getattr(in_effect, setting) != getattr(config, setting):
            detail = f"this {setting} has no effect, since the admins' signed settings set another"
            findings.append(warning("config", detail, "change it with `modeldrop configure`"))
    findings = [finding for finding in findings if finding.verdict in ("warning", "failed")]
    if not path.exists():
        # A new board may be set up before it has its network. For an enrolled one it is an error.
        findings = [f._replace(verdict="warning") if f.check == "broker" else f for f in findings]
    if not as_json:
        _show(findings)
    if faults := [finding for finding in findings if finding.verdict == "failed"]:
        why = f"nothing was changed (see --force): {faults[0].detail}\n{faults[0].remedy}"
        raise Rejected(Code.BROKER_REFUSED, why)

    enrolment.write()
    status = None if root else start()
    if as_json:
        named = config.device if root else name
        report = {"device": named, "config": str(path), "status": status}
        terminal.emit_json(report | {"findings": [finding._asdict() for finding in findings]})
    elif root:
        terminal.say(f"Wrote {path}.")
    else:
        terminal.say(f"Wrote {path}, and started the service.\nThis is device {name}.")


@grouped
def doctor(
    *,
    broker: Broker,
    trust: Trust = None,
    group: Groups = None,
    device: Device = None,
    secret: Secrets = None,
    state_dir: Annotated[Path | None, Option(metavar="DIR", help="The daemon's.")] = None,
    operator: Annotated[
        Path | None,
        Option(metavar="FILE", help="A config with an operator's login, to test every right."),
    ] = None,
    remote: Annotated[
        str | None, Option(metavar="D", help="Have this device check itself, over the broker.")
    ] = None,
    key: Annotated[
        list[str] | None,
        Option(metavar="FILE|URI", help="For --remote: an admin's private key. May be repeated."),
    ] = None,
    passphrase_file: Annotated[
        Path | None,
        Option(metavar="FILE", envvar="MODELDROP_PASSPHRASE_FILE", help="The key's passphrase."),
    ] = None,
    timeout: Annotated[
        float, Option(metavar="SECONDS", min=0, help="For --remote: how long to wait.")
    ] = 180,
    as_json: Json = False,
) -> None:
    """Check a board and its broker, and say how to mend what is wrong."""
    flags = {"trust": trust, "groups": group, "device": device, "state_dir": state_dir}
    flags |= {"secret": secret}
    if remote is None:
        findings = _check_here(broker, flags, operator)
    elif operator or any(flags.values()):
        raise BadParameter(
            "with --remote the device checks its own settings: leave out --device, --group, "
            "--trust, --secret, --state-dir and --operator"
        )
    else:
        from modeldrop.cli.remote import remote_findings

        signing = Signing(key=key, passphrase_file=passphrase_file)
        if not (lines := remote_findings(remote, broker, signing, timeout)):
            raise Rejected(Code.MALFORMED, f"{remote} answered with no finding: see its logs")
        findings = map(from_json, lines)
    seen = list(findings) if as_json else _show(findings)
    counts = Counter(finding.verdict for finding in seen)
    if as_json:
        terminal.emit_json({"ok": not counts["failed"], "findings": [f._asdict() for f in seen]})
    else:
        tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
        terminal.say(f"\n{len(seen)} checks: {tally}.")
    raise Exit(1 if counts["failed"] else 0)


def _check_here(broker: Broker, flags: dict[str, Any], operator: Path | None) -> Iterable[Finding]:
    from modeldrop.tools.doctor.checks import run_checks

    path = broker.config or _config_from_environment()
    if path is None and installation.CONFIG.exists():
        path = installation.CONFIG
    return run_checks(
        lambda: replace(broker, config=path).settings(**flags),
        is_service=path is not None and path.resolve() == installation.CONFIG.resolve(),
        operator=load_config(operator, environment={}) if operator else None,
    )


def _config_from_environment() -> Path | None:
    return Path(path) if (path := os.environ.get("MODELDROP_CONFIG")) else None


def _show(findings: Iterable[Finding]) -> list[Finding]:
    """Print each finding as it is made, and return them all."""
    seen = []
    for finding in findings:
        seen.append(finding)
        verdict = (f"{finding.verdict:9}", _STYLES[finding.verdict])
        line = Text.assemble(verdict, f"{printable(finding.check):13}", printable(finding.detail))
        terminal.out.print(line, soft_wrap=True)
        if finding.remedy:
            terminal.say(f"{'':22}-> {printable(finding.remedy)}")
    return seen
