"""Workers from the fork server."""

import asyncio
import os
import signal

import psutil
import pytest

from modeldrop.pool import forking
from modeldrop.pool.forking import ForkServer
from modeldrop.pool.process import Worker
from modeldrop.protocol.errors import Code, ModeldropError
from modeldrop.worker.ipc import Kind
from rigs.fleet import is_fork_server
from rigs.worker import load_of

ONCE = {"seconds": 0, "runs": 1, "sample": None}


@pytest.fixture
def run(affine):
    """run(check) calls check(start) on a new server, and sees that no child is left."""

    def run(check):
        before, forks, workers = set(psutil.Process().children()), ForkServer(), []

        async def start():
            workers.append(await Worker.start(load_of(affine(2)), forks=forks))
            return workers[-1]

        async def main():
            try:
                await check(start)
            finally:
                await asyncio.gather(*(worker.stop() for worker in workers))
                forks.stop()

        asyncio.run(main())
        assert set(psutil.Process().children()) <= before

    return run


def servers():
    return list(filter(is_fork_server, psutil.Process().children()))


def test_workers_are_our_children_and_outlive_a_server_that_is_killed(run):
    async def check(start):
        first, second = await asyncio.gather(start(), start())
        assert {psutil.Process(w.pid).ppid() for w in (first, second)} == {os.getpid()}
        (server,) = servers()
        server.kill()
        while server.status() != psutil.STATUS_ZOMBIE:
            await asyncio.sleep(0.01)
        for worker in (first, await start()):
            assert len((await worker.call(Kind.TIME, ONCE, timeout_s=60)).meta["spans"]) == 1
        os.kill(second.pid, signal.SIGSEGV)
        with pytest.raises(ModeldropError, match="Segmentation fault"):
            await second.call(Kind.TIME, ONCE, timeout_s=60)

    run(check)


def test_server_stays_only_while_workers_share_its_memory(run, monkeypatch):
    monkeypatch.setattr(forking, "LINGER_S", 0.05)

    async def check(start):
        _, second = await asyncio.gather(start(), start())
        await asyncio.sleep(0.2)
        assert servers()
        await second.stop()
        while servers():
            await asyncio.sleep(0.01)

    run(check)


def test_start_that_is_cancelled_leaves_no_process(run):
    async def check(start):
        starting = asyncio.create_task(start())
        await asyncio.sleep(0.02)
        starting.cancel()
        await start()

    run(check)


def test_server_that_cannot_import_says_why(run, tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise ImportError('numpy is broken')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    async def check(start):
        with pytest.raises(ModeldropError, match="numpy is broken") as raised:
            await start()
        assert raised.value.code == Code.MODEL_UNAVAILABLE

    run(check)
