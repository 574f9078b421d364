"""Checks of each broker that the daemon would use."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence

from modeldrop.config.settings import Config, Endpoint
from modeldrop.protocol.errors import Code, ModeldropError
from modeldrop.protocol.topics import Topics
from modeldrop.tools.doctor import features
from modeldrop.tools.doctor.echoes import Echoes, check_stated_size
from modeldrop.tools.doctor.findings import Finding, failed, ok
from modeldrop.tools.doctor.rights import Right, RightsCheck, job_rights, update_rights
from modeldrop.tools.doctor.tls import check_route
from modeldrop.transport.features import probe_retention, probe_sharing
from modeldrop.transport.mqtt.connect import check_credentials
from modeldrop.transport.prober import Prober


async def check_brokers(
    config: Config, device: str, operator: Config | None = None, *, measure: bool = True
) -> list[Finding]:
    try:
        check_credentials(config)
    except ModeldropError as error:
        remedy = "correct that file or setting; to check the system service, use sudo"
        return [failed("login", error.message, remedy)]
    rights = {endpoint: list(job_rights(config, device)) for endpoint in config.brokers()}
    for endpoint in config.brokers(updates=True):
        rights.setdefault(endpoint, []).extend(update_rights(config, device))

    async def check(endpoint: Endpoint) -> list[Finding]:
        findings = await asyncio.to_thread(list, check_route(config, endpoint))
        if not any(finding.verdict == "failed" for finding in findings):
            try:
                checks = _check(config, device, endpoint, rights[endpoint], operator, measure)
                async for found in checks:
                    findings.append(found)
            except ModeldropError as error:
                findings.append(_explain(error))
        return findings

    # One at a time: two URLs may lead to one broker, where the probes would meet.
    found = {endpoint: await check(endpoint) for endpoint in rights}
    return list(_together(found, (config.brokers(), config.brokers(updates=True))))


def _together(
    found: dict[Endpoint, list[Finding]], lists: Iterable[Sequence[Endpoint]]
) -> Iterator[Finding]:
    """Each finding names its broker. One that is down is a warning while another stands in."""
    down = {e for e, of in found.items() if ("broker", "failed") in (f[:2] for f in of)}
    needed = {endpoint for brokers in lists if down >= set(brokers) for endpoint in brokers}
    for endpoint, findings in found.items():
        for finding in findings:
            if len(found) > 1 and str(endpoint) not in finding.detail:
                finding = finding._replace(detail=f"{endpoint}: {finding.detail}")
            if finding[:2] == ("broker", "failed") and endpoint not in needed:
                finding = finding._replace(verdict="warning")
            yield finding


async def _check(
    config: Config,
    device: str,
    endpoint: Endpoint,
    rights: list[Right],
    operator: Config | None,
    measure: bool,
) -> AsyncIterator[Finding]:
    probe = Topics(config.prefix).probe(device)
    async with Prober(config, endpoint, device) as prober:
        yield ok("broker", f"{endpoint} speaks MQTT {'5' if prober.link.v5 else '3.1.1'}")
        for lack in prober.session.capabilities.lacking(qos=1, filters=["#"]):
            yield features.lacking("features", lack.message)
        if endpoint in config.brokers():
            sharing = await probe_sharing(prober, probe)
            yield features.check_sharing(sharing)
            if sharing is False:  # the ACL would take the blame
                rights = [r for r in rights if not (r.subscription or "").startswith("$share/")]
        if endpoint in config.brokers(updates=True):
            yield features.check_retention(await probe_retention(prober, probe), config)
    async with contextlib.AsyncExitStack() as stack:
        ours = await stack.enter_async_context(Prober(config, endpoint, device))
        observer = None
        if operator:
            try:
                observer = await stack.enter_async_context(Prober(operator, endpoint, "operator"))
            except ModeldropError as error:
                yield failed("operator", error.message, "correct the login in the --operator file")
        for finding in await RightsCheck(config, device, ours, observer).run(rights):
            yield finding
    if not measure:
        return
    # A new connection, which no real job or frame reaches.
    async with Prober(config, endpoint, device) as prober:
        echoes = Echoes(prober, probe)
        if await echoes.work():
            yield await echoes.check_round_trip()
            yield await echoes.check_size()
        else:
            yield check_stated_size(prober)


def _explain(error: ModeldropError) -> Finding:
    if error.code == Code.BROKER_REFUSED:
        remedy = "check username and password_file; Mosquitto 2 refuses clients that give none"
        return failed("login", error.message, remedy)
    remedy = "check that the URL's scheme fits that port, and whether the broker wants cert_file"
    return failed("connection", error.message, remedy)
