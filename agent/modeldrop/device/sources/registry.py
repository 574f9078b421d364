"""A device's sources, each read once however many streams name it."""

import asyncio
from collections.abc import Callable, Hashable, Mapping

from modeldrop.aio import Slot
from modeldrop.device.jobs.queue import JobQueue
from modeldrop.device.jobs.stream_output import StreamOutput
from modeldrop.device.resources import ResourceBudget
from modeldrop.device.sources.source import Source
from modeldrop.protocol.status import Problem, SourceHealth


class Sources:
    def __init__(
        self,
        host: ResourceBudget,
        queues: Mapping[str, JobQueue],
        output: StreamOutput,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called when a problem begins or ends."""
        self._host, self._queues, self._output, self._on_change = host, queues, output, on_change
        self._sources: dict[str, Source] = {}
        self._slots: dict[str, Slot] = {}
        self.reconfigure()

    def reconfigure(self) -> None:
        """Follow the host's config. A source whose settings are the same is not disturbed."""
        config, before = self._host.config, self._sources
        self._sources = {}
        for text in dict.fromkeys(stream.source for stream in config.streams if stream.source):
            streams = [stream for stream in config.streams if stream.source == text]
            key: Hashable = tuple((stream, config.for_model(stream.model)) for stream in streams)
            if (slot := self._slots.setdefault(text, Slot())).key == key:
                self._sources[text] = before[text]
            else:
                source = Source(streams, self._host, self._queues, self._output, self._on_change)
                self._sources[text] = source
                slot.start(source.run, key)
        for text in before.keys() - self._sources.keys():
            self._slots[text].cancel()

    async def run(self, stopping: asyncio.Event) -> None:
        try:
            await stopping.wait()
        finally:
            await asyncio.gather(*(slot.clear() for slot in self._slots.values()))

    def wake(self) -> None:
        for source in self._sources.values():
            source.wake()

    def health(self) -> dict[str, SourceHealth]:
        return {name: s.health() for s in self._sources.values() for name in s.names}

    def problems(self) -> list[Problem]:
        return [problem for source in self._sources.values() for problem in source.problems()]
