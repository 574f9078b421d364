"""The gates that a release passes before it serves a job."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from modeldrop.device.storage.stored_release import StoredRelease
from modeldrop.pool.allocation import Plan
from modeldrop.pool.pool import Pool
from modeldrop.protocol.deployment import Gates
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable, blames_release
from modeldrop.protocol.interface import interface_change
from modeldrop.protocol.release import Platform, Release, Variant
from modeldrop.worker import ipc
from modeldrop.worker.ipc import Kind


class Shortlist(NamedTuple):
    variants: tuple[str, ...]
    dropped: dict[str, str]


def shortlist(release: Release, platform: Platform, native_code: bool) -> Shortlist:
    """The variants worth fetching."""
    if release.runs_code and not native_code:
        raise Rejected(
            Code.NOT_PERMITTED, "it has Python code, which takes a key with native_code here"
        )
    errors = {v.name: _obstacle(v, platform, native_code) for v in release.variants}
    dropped = {name: error for name, error in errors.items() if error}
    if len(dropped) == len(errors):
        raise _summary(dropped)
    kept = tuple(name for name in errors if name not in dropped)
    return Shortlist(kept, {name: str(error) for name, error in dropped.items()})


async def accept(stored: StoredRelease, variants: Shortlist) -> tuple[Shortlist, Pool]:
    """Run the samples on each variant, one at a time. The pool is the first one's that passed."""
    errors: dict[str, ModeldropError] = {}
    interfaces: dict[str, Mapping[str, Any]] = {}
    pool = None
    # Backwards, so that the worker that is left running is the first variant's.
    for name in reversed(variants.variants):
        if pool:
            await pool.stop()
        try:
            pool = await start_checked(stored, Plan(name))
            interfaces = {name: pool.loaded, **interfaces}
        except ModeldropError as error:
            # It is not dropped for good over a transient error, while its runtime is there.
            if not blames_release(error.code) and error.code != Code.RUNTIME_MISSING:
                raise
            pool, errors = None, {name: error, **errors}
    if not interfaces:
        raise _summary(errors)
    dropped = variants.dropped | {name: str(error) for name, error in errors.items()}
    first = next(iter(interfaces))
    for name, interface in interfaces.items():
        if change := interface_change(interfaces[first], interface):
            dropped[name] = f"clients would notice it: {change}"
    passed = Shortlist(tuple(name for name in interfaces if name not in dropped), dropped)
    return passed, pool or await start_checked(stored, Plan(first))


async def start_checked(stored: StoredRelease, plan: Plan) -> Pool:
    doing, pool = "loading it", None
    timeout_s = stored.host.config.for_model(stored.model).job_timeout_s
    try:
        pool = await stored.start(plan)
        for name, check in stored.checks():
            doing = f"sample {name}"
            await pool.workers[0].call(
                Kind.CHECK, check, timeout_s=timeout_s or stored.host.config.limits.job_timeout_s
            )
    except BaseException as error:
        if pool:
            await pool.stop()
        if not isinstance(error, ModeldropError) or not blames_release(error.code):
            raise
        if pool is None and isinstance(error, Rejected):
            raise
        code = Code.SAMPLE_FAILED if pool else Code.LOAD_FAILED
        raise Rejected(code, f"{doing}: {error}") from None
    return pool


async def check_budgets(stored: StoredRelease, pool: Pool, gates: Gates) -> None:
    if gates.max_latency_ms:
        request = ipc.Time(seconds=0.2, runs=5, sample=stored.timing_sample())
        timeout_s = stored.host.config.limits.load_timeout_s
        try:
            reply = await pool.workers[0].call(Kind.TIME, request, timeout_s=timeout_s)
        except ModeldropError as error:
            if not blames_release(error.code):
                raise
            raise Rejected(Code.OVER_BUDGET, f"timing it: {error}") from None
        # The fastest run: live jobs can only have slowed the others, through no fault of its own.
        latency_ms = 1000 * min(end - start for start, end in reply.meta["spans"])
        if latency_ms > gates.max_latency_ms:
            raise Rejected(
                Code.OVER_BUDGET,
                f"an inference takes {latency_ms:.3g} ms on {pool.plan.threads} thread(s), "
                f"and the budget is {gates.max_latency_ms:g} ms",
            )
    if gates.max_memory_mib and (used := pool.memory_bytes() / 2**20) > gates.max_memory_mib:
        raise Rejected(
            Code.OVER_BUDGET,
            f"its workers take {used:.0f} MiB, and the budget is {gates.max_memory_mib:g} MiB",
        )


def _obstacle(variant: Variant, platform: Platform, native_code: bool) -> ModeldropError | None:
    if variant.is_native_code and not native_code:
        return Rejected(Code.NOT_PERMITTED, "it is native code, which its key may not deploy here")
    why = variant.obstacle(platform)
    if why is None:
        return None
    with_runtime = platform.model_copy(
        update={"runtimes": {variant.runtime: variant.needs.runtime_version or ""}}
    )
    if variant.obstacle(with_runtime):
        return Rejected(Code.UNSUPPORTED, why)
    return Unavailable(Code.RUNTIME_MISSING, why)


def _summary(errors: Mapping[str, ModeldropError]) -> ModeldropError:
    """One error for a release none of whose variants will do. It is transient if any one is."""
    first = next(iter(errors.values()))
    lead = next((error for error in errors.values() if isinstance(error, Unavailable)), first)
    if len(errors) == 1:
        return lead
    return type(lead)(lead.code, "; ".join(f"{name}: {error}" for name, error in errors.items()))
