"""A device's sources, each read once however many streams name it."""

import asyncio
from collections.abc import Callable, Mapping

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
        streams = host.config.streams
        self._sources = [
            Source([s for s in streams if s.source == text], host, queues, output, on_change)
            for text in dict.fromkeys(stream.source for stream in streams if stream.source)
        ]

    async def run(self, stopping: asyncio.Event) -> None:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(source.run()) for source in self._sources]
            await stopping.wait()
            for task in tasks:
                task.cancel()

    def wake(self) -> None:
        for source in self._sources:
            source.wake()

    def health(self) -> dict[str, SourceHealth]:
        return {name: source.health() for source in self._sources for name in source.names}

    def problems(self) -> list[Problem]:
        return [problem for source in self._sources for problem in source.problems()]
