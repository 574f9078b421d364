"""A model's queue and the device's budget of bytes, with no broker and no worker process."""

import asyncio
import collections
import itertools
import json
import sys
import types
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modeldrop.config.settings import Config, Limits
from modeldrop.device.jobs.job import Job
from modeldrop.device.jobs.queue import JobQueue
from modeldrop.device.resources import JobMemory
from modeldrop.pool import cores
from modeldrop.pool.activity import Activity
from modeldrop.pool.allocation import Plan
from modeldrop.pool.cores import Cores
from modeldrop.pool.pool import Pool
from modeldrop.pool.process import Reply
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.worker.ipc import Failure, JobInfo, ResultInfo

MIB = 1 << 20
_times = itertools.count()


class Answers(list):
    """A way to reply, which keeps "ok" or the error's code."""

    congested = False

    def send_result(self, body, header_length):
        self.append("ok")

    def send_error(self, body):
        self.append(json.loads(body)["code"])


class HeldWorker:
    alive = True

    def __init__(self):
        self.pending, self.started, self.threads = collections.deque(), [], []

    def send(self, kind, info, payload, timeout_s, done):
        self.pending.append(done)
        self.started.append(info.id)
        self.threads.append(info.threads or 1)

    def finish(self, outcome=Reply(ResultInfo(0), b"{}")):  # noqa: B008
        self.pending.popleft()(outcome)


def host_with(**limits):
    config = Config(limits=limits)
    memory = JobMemory(config.limits)
    return types.SimpleNamespace(
        config=config, activity=Activity(), job_memory=memory, cores=Cores(2)
    )


def serving(host, release="0" * 64, wider=()):
    queue, pool = JobQueue("m", host), Pool({"release": release}, Plan("v", wider=wider))
    pool.workers.append(HeldWorker())
    queue.switch(pool)
    return queue, pool.workers[0]


def job(answers, name="j", size=10, source=None):
    return Job("m", None, bytes(size), JobInfo(name, next(_times), source=source), answers)


def test_jobs_start_in_order_and_those_past_the_limit_are_overloaded():
    (queue, worker), answers = serving(host_with(max_queue_jobs=2)), Answers()
    for name in "abcde":
        queue.submit(job(answers, name))
    assert worker.started == ["a", "b"] and answers == ["overloaded"]
    while worker.pending:
        worker.finish()
    assert worker.started == [*"abcd"] and answers[1:] == ["ok"] * 4 and not queue.unanswered


def test_crash_is_tried_once_more_and_a_timeout_is_not():
    (queue, worker), answers = serving(host_with()), Answers()
    for code, tries in ((Code.WORKER_CRASHED, 2), (Code.TIMEOUT, 1)):
        queue.submit(job(answers))
        for _ in range(tries):
            worker.finish(Failure(code, "why"))
    assert answers == ["worker_crashed", "timeout"] and not worker.pending


def test_nothing_starts_while_answers_cannot_leave():
    (queue, worker), answers = serving(host_with()), Answers()
    answers.congested = True
    queue.submit(job(answers))
    assert not worker.started
    answers.congested = False
    queue.pump()
    assert worker.started


def test_frames_and_jobs_take_turns_and_the_newest_frame_wins():
    (queue, worker), answers = serving(host_with()), Answers()
    queue.held = True
    for name in ("old", "new"):
        queue.submit_frame(job(answers, name, source="door"))
    for name in "ab":
        queue.submit(job(answers, name))
    queue.held = False
    queue.pump()
    while worker.pending:
        worker.finish()
    assert worker.started == ["a", "new", "b"] and queue.health().skipped == 1


def test_frame_that_replaces_a_smaller_one_is_held_to_the_limit():
    host, answers = host_with(max_queue_bytes=4 * MIB), Answers()
    queue = JobQueue("m", host)
    for size, source in itertools.product((1, MIB), range(100)):
        queue.submit_frame(job(answers, size=size, source=str(source)))
    assert 3 * MIB < host.job_memory.used_bytes < 4.2 * MIB and queue.unanswered == 100


def test_models_share_one_budget_and_their_backlogs_leave_room_for_another():
    host, answers = host_with(max_buffered_bytes=16 * MIB), Answers()
    for queue, _ in (serving(host), serving(host)):
        for _ in range(100):
            queue.submit(job(answers, size=MIB // 4))
    assert 12 * MIB < host.job_memory.used_bytes <= 16 * MIB and set(answers) == {"overloaded"}
    queue, worker = serving(host)
    queue.submit(job(answers, size=MIB // 4))
    assert worker.started


def test_unsent_answers_count_and_a_result_with_no_room_is_refused_by_name():
    host, answers = host_with(max_buffered_bytes=4 * MIB, max_result_bytes=2 * MIB), Answers()
    queue, worker = serving(host)
    queue.submit(job(answers))
    host.job_memory.outboxes.append(lambda: 5 * MIB)
    queue.submit(job(answers))
    worker.finish(Reply((0,), bytes(2 * MIB)))
    assert answers == ["overloaded", "overloaded"]


@pytest.mark.parametrize("end", ["answered", "failed", "held and requeued", "closed"])
def test_every_end_of_a_job_frees_its_payload_and_its_share_of_the_budget(end):
    host, answers, held = host_with(), Answers(), []
    (queue, worker), made = serving(host), job(answers, size=1000)
    payload = made.payload
    queue.on_fault = lambda failed, _: not held.append(failed)
    queue.held = end == "closed"
    queue.submit(made)
    del made
    if end == "closed":
        queue.submit_frame(job(answers, source="door"))
        queue.close(Rejected(Code.UNKNOWN_MODEL, "gone"))
    elif end == "held and requeued":
        worker.finish(Failure(Code.TIMEOUT, "why"))
        assert held[0].payload is payload and host.job_memory.used_bytes > 1000
        queue.requeue(held.pop())
        worker.finish()
    else:
        worker.finish(Failure(Code.BAD_INPUT, "why")) if end == "failed" else worker.finish()
    references = sys.getrefcount(payload)
    assert len(answers) == 1 and host.job_memory.used_bytes == 0 and references == 2


def test_default_budget_follows_limits_that_a_config_has_raised():
    assert JobMemory(Limits()).limit_bytes == 64 * MIB
    for key in ("max_queue_bytes", "max_job_bytes"):
        assert JobMemory(Limits(**{key: 100 * MIB})).limit_bytes == 200 * MIB


def test_job_borrows_an_idle_core_and_gives_it_back_to_an_owner_that_waited():
    async def check():
        host = host_with()
        (big, wide), (small, owner) = serving(host, wider=(2,)), serving(host)
        big.submit(job(Answers()))
        small.submit(job(Answers()))
        big.submit(job(Answers()))
        assert wide.threads == [2, 1] and not owner.started
        wide.finish()
        assert len(owner.started) == 1
        owner.finish()
        wide.finish()
        big.submit(job(Answers()))
        assert wide.threads[-1] == 1, "the owner was at work a moment ago"

    asyncio.run(check())


def test_nobody_waits_for_long_behind_a_borrower_that_hangs(monkeypatch):
    monkeypatch.setattr(cores, "MAX_WAIT_S", 0.05)

    async def check():
        host = host_with()
        (big, hung), (small, owner) = serving(host, wider=(2,)), serving(host)
        big.submit(job(Answers()))
        small.submit(job(Answers()))
        async with asyncio.timeout(10):
            while not owner.started:
                await asyncio.sleep(0.01)
        assert hung.threads == [2]

    asyncio.run(check())


@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), max_size=60))
def test_running_threads_stay_within_the_budget_and_every_job_gets_its_turn(steps):
    async def check():
        host, answers = host_with(), Answers()
        host.cores.cpus = 4
        models = [serving(host, wider=wider) for wider in ((4, 2), (4,), (2,), ())]
        for index, is_submitted in steps:
            queue, worker = models[index]
            if is_submitted:
                queue.submit(job(answers))
            elif worker.pending:
                worker.finish()
            assert sum(w.threads[-len(w.pending)] for _, w in models if w.pending) <= 4
        while busy := [worker for _, worker in models if worker.pending]:
            busy[0].finish()
        assert answers == ["ok"] * sum(is_submitted for _, is_submitted in steps)

    with mock.patch.object(cores, "MAX_WAIT_S", 3600):
        asyncio.run(check())
