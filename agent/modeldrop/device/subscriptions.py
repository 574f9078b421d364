"""A device's subscriptions to its deployments, and probes of the broker when none arrives."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterable

from modeldrop.config.settings import Config
from modeldrop.protocol.errors import Code, ModeldropError, Rejected
from modeldrop.protocol.model_list import listed_models
from modeldrop.protocol.topics import MODEL_LIST, Address, Topics, targets_of
from modeldrop.transport import features
from modeldrop.transport.features import Retention
from modeldrop.transport.mqtt.codec import Message
from modeldrop.transport.mqtt.session import Session
from modeldrop.transport.prober import Prober

log = logging.getLogger(__name__)

_TOPICS_AT_ONCE = 32  # AWS IoT Core allows 50 subscriptions
_DELIVERY_S = 2.0
_PROBE_AFTER_S = 5.0
_NO_LIST = (
    f"{features.EXACT_ONLY} and has no list of models, so a new model that is pushed while this "
    "device is away will not reach it: push from a modeldrop later than 0.1.0, or name `models` "
    "in this device's config"
)


class DeploymentSubscriptions:
    """Wildcards bring every deployment as it is published, and on most brokers the retained ones.

    On the others, the list of models says which retained deployments to ask for by name. Anyone
    who can write it can only cause a bounded number of subscriptions.
    """

    def __init__(
        self, config: Config, device: str, session: Session, held: Callable[[], Iterable[str]]
    ) -> None:
        """`held` gives the models that the device has."""
        self.on_change: Callable[[], None] = lambda: None
        self._config, self._device, self._session, self._held = config, device, session, held
        self._topics, self._targets = Topics(config.prefix), targets_of(device, config.all_groups())
        self._listed: frozenset[str] = frozenset()
        self._fetched: set[str] = set()
        self._retention: Retention | None = None
        self._shares: bool | None = None
        self._got_retained = False
        self._filters: list[str] = []
        self._fetch_due, self._status_seen = asyncio.Event(), asyncio.Event()

    def subscribe(self, config: Config) -> None:
        """Calling it again follows a change of groups, and brings all that is retained again."""
        self._config, self._targets = config, targets_of(self._device, config.all_groups())
        topics, models = self._topics, config.models
        filters = [topics.desired(t, m) for t in self._targets for m in models or ("+",)]
        self._session.unsubscribe(set(self._filters) - set(filters))
        self._filters = filters
        self._session.subscribe(filters if models else [*filters, topics.model_list()])
        self._fetch_again()

    def connected(self) -> None:
        for lack in self._session.capabilities.lacking(retain=True, qos=1, filters=["+"]):
            log.warning("%s", lack, extra={"code": lack.code})
        self._fetch_again()

    def _fetch_again(self) -> None:
        self._fetched.clear()
        self._fetch_due.set()

    def on_message(self, address: Address, message: Message) -> None:
        """Give it every message of the session."""
        if address.kind == "status":
            self._status_seen.set()
        elif address.kind == "desired":
            self._got_retained |= message.retain
            if address.model == MODEL_LIST and message.topic == self._topics.model_list():
                before, self._listed = self._listed, listed_models(message.payload)
                self._fetch_due.set()
                if bool(before) != bool(self._listed):
                    self.on_change()

    def problems(self) -> list[ModeldropError]:
        """What the probes found. The session reports what the broker announced."""
        unlisted = not (self._listed or self._config.models)
        lacks = {
            features.NO_RETAINED: self._retention is Retention.NONE and not self._got_retained,
            _NO_LIST: self._retention is Retention.EXACT_ONLY and unlisted,
            features.NO_SHARED: self._shares is False,
        }
        return [Rejected(Code.BROKER_REFUSED, why) for why, holds in lacks.items() if holds]

    async def run(self) -> None:
        await asyncio.gather(self._fetch_by_name(), self._probe_broker())

    async def _fetch_by_name(self) -> None:
        while True:
            await self._fetch_due.wait()
            self._fetch_due.clear()
            if self._config.models or not (self._listed or self._retention is Retention.EXACT_ONLY):
                continue
            models = {*self._listed, *self._held()}
            new, self._fetched = sorted(models - self._fetched), models
            topics = [self._topics.desired(t, model) for model in new for t in self._targets]
            for start in range(0, len(topics), _TOPICS_AT_ONCE):
                batch = topics[start : start + _TOPICS_AT_ONCE]
                self._session.subscribe(batch)
                await self._session.settled()
                await asyncio.sleep(_DELIVERY_S)
                self._session.unsubscribe(batch)

    async def _probe_broker(self) -> None:
        """Once, and again on each new connection for as long as something is lacking."""
        probed_on = None
        while probed_on is None or self.problems():
            # Our own status came back, so the broker took it and lets us read it.
            await self._status_seen.wait()
            await asyncio.sleep(min(_PROBE_AFTER_S, self._config.health_interval_s))
            self._status_seen.clear()
            if (link := self._session.link) and link is not probed_on:
                probed_on = link
                with contextlib.suppress(ModeldropError):  # a policy may refuse another client id
                    await self._probe(link.v5)
                for problem in self.problems():
                    log.warning("%s", problem, extra={"code": problem.code})
                self._fetch_due.set()
                self.on_change()

    async def _probe(self, v5: bool) -> None:
        config, device, topics = self._config, self._device, self._topics
        if not self._got_retained and self._session.capabilities.retain:
            async with Prober(config, self._session.endpoint, device) as prober:
                self._retention = await features.read_retained(prober, topics.status(device))
        if config.groups and v5 and not config.update_broker:
            self._shares = self._session.capabilities.shared_subscriptions
        elif config.groups:
            async with Prober(config, config.brokers()[0], device) as prober:
                self._shares = await features.probe_sharing(prober, topics.probe(device))
