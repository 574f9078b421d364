"""Finding a broker, and a version of MQTT, that takes our connection."""

from collections.abc import Iterable
from dataclasses import replace

from modeldrop.config.settings import Config, Endpoint
from modeldrop.protocol.errors import ModeldropError, Rejected, Unavailable
from modeldrop.transport.mqtt.capabilities import Capabilities
from modeldrop.transport.mqtt.connect import ClientOptions
from modeldrop.transport.mqtt.connection import (
    Link,
    Listener,
    Unanswered,
    WillRefused,
    WrongVersion,
)


class Dialer:
    """It remembers which brokers have spoken MQTT 5."""

    def __init__(self, config: Config, identity: ClientOptions, listener: Listener) -> None:
        self.errors: list[ModeldropError] = []
        """Why the last attempt passed over each broker that it did."""
        self._config, self._identity, self._listener = config, identity, listener
        self._spoke_v5: set[Endpoint] = set()

    async def first_of(self, endpoints: Iterable[Endpoint]) -> tuple[Endpoint, Link]:
        """Try each once, in order. If all fail, the error gives the reason for each."""
        errors = self.errors = []
        for endpoint in endpoints:
            try:
                return endpoint, await self._open_any_version(endpoint)
            except ModeldropError as error:
                errors.append(error)
        if len(errors) == 1:
            raise errors[0]
        transient = [error for error in errors if isinstance(error, Unavailable)]
        why = "; ".join(dict.fromkeys(error.message for error in errors))
        raise (Unavailable if transient else Rejected)((transient or errors)[0].code, why)

    async def _open_any_version(self, endpoint: Endpoint) -> Link:
        """On MQTT 5, and then on 3.1.1."""
        version = self._config.mqtt_version
        # A broker that once spoke 5 and now hangs up is restarting, and 3.1.1 promises less.
        trial = version == "auto" and endpoint not in self._spoke_v5
        try:
            link = await self._open(endpoint, version != "3.1.1", trial)
        except (WrongVersion, Unanswered) as error:
            if version != "auto" or not (trial or isinstance(error, WrongVersion)):
                raise
            link = await self._open(endpoint, False, False)
        (self._spoke_v5.add if link.v5 else self._spoke_v5.discard)(endpoint)
        return link

    async def _open(self, endpoint: Endpoint, v5: bool, trial: bool) -> Link:
        """A broker that refuses our will is asked again with a will that needs less."""
        known, identity = Capabilities(), replace(self._identity, endpoint=endpoint)
        while True:
            try:
                return await Link.open(
                    self._config, identity, v5, self._listener, trial=trial, known=known
                )
            except WillRefused as refused:
                if known == (known := known._replace(**refused.lacks)):
                    raise
