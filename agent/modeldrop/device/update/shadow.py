"""Showing a candidate a share of live jobs, after they are answered, and comparing its answers."""

import asyncio
from collections.abc import Callable

from modeldrop.device.jobs.job import Job
from modeldrop.device.jobs.queue import JobQueue
from modeldrop.device.storage.stored_release import StoredRelease
from modeldrop.pool.allocation import Plan
from modeldrop.pool.process import Reply
from modeldrop.protocol.deployment import Shadow
from modeldrop.protocol.errors import Code, ModeldropError, Rejected
from modeldrop.worker import ipc
from modeldrop.worker.ipc import Kind


async def shadow(
    release: StoredRelease,
    variant: str,
    queue: JobQueue,
    gate: Shadow,
    on_progress: Callable[[int, int], None],
) -> None:
    """Return once enough jobs agree, however long they take to come."""
    offered: asyncio.Queue[tuple[Job, Reply]] = asyncio.Queue(1)
    credit = 1.0

    def offer(job: Job, reply: Reply) -> None:
        nonlocal credit
        credit += gate.share
        if credit >= 1:
            credit -= 1
            if not offered.full():
                offered.put_nowait((job, reply))

    # One thread at the lowest priority, so that it delays no live job.
    pool = await release.start(Plan(variant), background=True)
    worker, timeout_s = pool.workers[0], release.host.config.limits.load_timeout_s
    compared = disagreed = 0
    queue.observers.append(offer)
    try:
        while compared < gate.jobs:
            on_progress(compared, gate.jobs)
            job, reply = await offered.get()
            request = ipc.Compare(
                job=tuple(job.info._replace(deadline=None)),
                job_bytes=len(job.payload),
                header_length=reply.meta[0],
            )
            try:
                body = job.payload + reply.body
                agrees = (await worker.call(Kind.COMPARE, request, body, timeout_s=timeout_s)).meta
            except ModeldropError as error:
                if not worker.alive:
                    raise Rejected(error.code, f"in the shadow of a live job, {error}") from None
                if error.code in (Code.SEQUENCE_LOST, Code.EXPIRED):
                    continue
                agrees = False
            compared, disagreed = compared + 1, disagreed + (not agrees)
            if (gate.jobs - disagreed) / gate.jobs < gate.agreement:
                raise Rejected(
                    Code.SHADOW_DISAGREED,
                    f"it disagreed with the serving version on {disagreed} of {compared} live "
                    f"jobs, and {gate.agreement:.0%} of {gate.jobs} must agree",
                )
    finally:
        queue.observers.remove(offer)
        await pool.stop()
