"""The topics through which Home Assistant finds a device."""

import re

from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.topics import Topics, device_target

AVAILABILITY = "availability"


def slug(text: str, *hidden: str) -> str:
    """An id in Home Assistant's alphabet. The digest keeps `a.b` and `a_b` apart."""
    digest = digest_of("\0".join((text, *hidden)).encode())
    return f"{re.sub('[^A-Za-z0-9_]', '_', text)[:64]}_{digest[:8]}"


class DiscoveryTopics:
    """Pass "+" for a component or an entity to get a filter."""

    def __init__(self, topics: Topics, discovery_prefix: str, device: str) -> None:
        self.node = f"modeldrop_{slug(device, topics.prefix)}"
        self._topics, self._prefix, self._device = topics, discovery_prefix, device

    def config(self, component: str, entity: str) -> str:
        return f"{self._prefix}/{component}/{self.node}/{entity}/config"

    def state(self, entity: str) -> str:
        return self._topics.build(device_target(self._device), "homeassistant", entity)
