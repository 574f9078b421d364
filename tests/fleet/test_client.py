"""The client under threads, callbacks, a close and a link that is down."""

import gc
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from modeldrop import Client, ModeldropError, Rejected
from rigs.link import PoorLink
from rigs.waiting import until

ONES = np.ones((1, 4), "float32")


def test_close_ends_every_other_threads_call(broker):
    def infer_until_closed(client, started):
        while True:
            started.set()
            try:
                client.infer("m", b"{}", device="nobody", timeout=0.001)
            except ModeldropError as error:
                if error.code != "timeout":
                    return error.code

    for _ in range(15):
        client, started, codes = Client(broker.url), threading.Event(), []
        threads = [
            threading.Thread(
                target=lambda *a, to=codes: to.append(infer_until_closed(*a)),
                args=(client, started),
                daemon=True,
            )
            for _ in range(8)
        ]
        for thread in threads:
            thread.start()
        started.wait()
        with ThreadPoolExecutor() as closers:
            for closing in [closers.submit(client.close) for _ in range(2)]:
                closing.result(30)
        for thread in threads:
            thread.join(30)
        assert codes == ["closed"] * 8


def test_jobs_in_flight_and_later_calls_fail_by_name(fleet):
    fleet.wire.subscribe("modeldrop/devices/nobody/infer/#")
    client = Client(fleet.broker.url)
    jobs = [client.submit("m", b"{}", device="nobody") for _ in range(600)]
    snapshots = client.watch(interval=0)
    next(snapshots)
    fleet.wire.first("modeldrop/devices/nobody/infer/#")
    client.close()
    assert {job.exception(0).code for job in jobs} == {"closed"}
    for call in (client.status, lambda: next(snapshots)):
        with pytest.raises(Rejected, match="closed") as raised:
            call()
        assert isinstance(raised.value, RuntimeError)


def test_callback_may_wait_for_the_client_and_close_it(fleet, affine):
    fleet.daemon("pi")
    fleet.push(affine(2))
    client, seen, finished = Client(fleet.broker.url), [], threading.Event()

    def again(done):
        twice = client.infer("m", done.result().outputs["y"], device="pi").outputs["y"]
        thrice = client.submit("m", twice, device="pi").result().outputs["y"]
        seen.extend([thrice[0, 0], list(client.status())])
        client.close()
        finished.set()

    client.submit("m", ONES, device="pi").add_done_callback(again)
    assert finished.wait(60)
    assert seen == [8, ["pi"]]


def test_waiting_in_on_progress_is_an_error_and_no_deadlock(fleet, affine):
    with pytest.raises(Rejected, match="on_progress"):
        fleet.push(affine(2), on_progress=lambda notice: fleet.client.status())
    assert fleet.client.status() == {}


def test_jobs_that_time_out_while_the_link_is_down_are_freed_and_never_run(fleet, affine):
    fleet.daemon("pi")
    fleet.push(affine(2))
    fleet.wire.subscribe("modeldrop/devices/pi/infer/m/#")
    with PoorLink(fleet.broker.port) as link, Client(link.url) as client:
        client.infer("m", ONES, device="pi")
        link.open.clear()
        link.cut()
        until(lambda: "is down" in str(client.submit("m", b"", device="pi", timeout=0).exception()))
        tracemalloc.start()
        try:
            jobs = [client.submit("m", bytes(1 << 20), device="pi", timeout=0.2) for _ in range(80)]
            assert {job.exception(30).code for job in jobs} == {"timeout"}
            gc.collect()
            assert tracemalloc.get_traced_memory()[0] < 4 << 20
        finally:
            tracemalloc.stop()
        link.cut()
        link.open.set()
        assert client.infer("m", ONES, device="pi", timeout=60).outputs["y"][0, 0] == 2
    assert max(len(m.payload) for m in fleet.wire.on("modeldrop/devices/pi/infer/m/#")) < 1000
