"""Streams' results through an outage, a kill and a power cut."""

import time

from rigs.disks import Disk
from rigs.outage import STREAM, Camera, Uplink


def test_results_survive_an_outage_with_a_kill_and_a_power_cut(
    fleet, affine, tmp_path, scale, tally
):
    frames = scale(30, 2000)
    with Disk(tmp_path, 64) as disk, Uplink(fleet.broker.port) as uplink:
        config = f"spool_bytes = 20_000_000\n{STREAM}"
        pi = fleet.daemon("pi", config, start=False, broker=uplink.url, wrapper=disk.wrapper)
        pi.state_dir = disk.mount / "state"
        pi.start()
        fleet.push(affine(1))
        camera, faults = Camera(fleet, pi), []
        uplink.go_down()
        began = time.time()
        for is_power_cut in (False, True):
            camera.send(frames, per_s=10)
            faults.append(time.time())
            if is_power_cut:
                disk.cut_power_to(pi.process)
            pi.kill()
            if is_power_cut:
                disk.power_on()
            pi.start()
            pi.until(lambda: "outputs" in pi.ask("m"))
        camera.send(frames, per_s=10)
        assert not camera.results()
        uplink.down, ended = False, time.time()
        pi.until(lambda: len(camera.times) - 1 in camera.results())
        results, drain_s = camera.results(), time.time() - ended
        pi.stop()
    assert list(results) == sorted(results)
    lost = [at for frame, at in enumerate(camera.times) if frame not in results]
    before_s = [min((f - at for f in faults if f >= at), default=99) for at in lost]
    tally(
        outage_s=round(ended - began),
        drain_s=round(drain_s),
        results=len(camera.times),
        arrived=len(results),
        lost_before_s=[round(each, 1) for each in before_s],
    )
    assert all(each <= 2 for each in before_s)
    assert all(abs(r["parameters"]["time"] - camera.times[n]) < 2 for n, r in results.items())
