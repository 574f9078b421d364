"""Updates over a poor link, and from a broker that has lost or spoiled a blob."""

import psutil
import pytest

from rigs.link import PoorLink
from rigs.load import Load
from rigs.waiting import until


def test_download_resumes_after_cuts_and_a_restart(fleet, affine, scale, tally):
    size = scale(24, 200) * 10**6
    with PoorLink(fleet.broker.port, bytes_per_s=8 * 10**6) as uplink:
        pi = fleet.daemon("pi", f'update_broker = "{uplink.url}"')
        fleet.push(affine(2))
        big, peaks = affine(3, padding_bytes=size), []
        uplink.open.clear()
        fleet.push(big, version="big", wait=None)
        before, idle = uplink.down_bytes, psutil.Process(pi.process.pid).memory_info().rss
        cuts = scale(1, 5)
        with Load(fleet.broker.port, "pi", "m", window=1) as load:
            uplink.open.set()
            for fault in range(1, cuts + 2):
                goal = before + size * fault / (cuts + 2)
                until(lambda goal=goal: uplink.down_bytes > goal, 300)
                peaks.append(psutil.Process(pi.process.pid).memory_info().rss)
                if fault == cuts:
                    pi.kill()
                    pi.start(ready=False)
                else:
                    uplink.cut()
                load.progress()
            pi.until(lambda: pi.serving("m") == "big", 300)
        moved = uplink.down_bytes - before
    assert size < moved < 1.05 * size and not load.errors()
    assert pi.ask("m")["outputs"][0]["data"] == [3, 6, 9, 12]
    tally(
        cuts=cuts, moved=round(moved / size, 4), jobs=load.sent, grown_kib=max(peaks) - idle >> 10
    )


@pytest.mark.parametrize(("spoiled", "code"), [(b"", "blob_missing"), (b"rot", "blob_corrupt")])
def test_bad_blob_is_named_and_pushing_again_repairs_it(fleet, affine, spoiled, code):
    pi = fleet.daemon()
    fleet.push(affine(2), version="v2")
    pi.stop()
    fleet.wire.subscribe("modeldrop/blobs/m/+")
    model = affine(3, padding_bytes=300_000)
    fleet.push(model, version="v3", wait=None)
    blobs = until(lambda: [m for m in fleet.wire.on("+/blobs/#") if len(m.payload) > 10_000])
    fleet.wire.publish(blobs[0].topic, spoiled, retain=True)
    pi.start()
    pi.until(lambda: pi.update("m").get("code") == code)
    assert blobs[0].topic[-64:] in pi.update("m")["detail"]
    assert pi.update("m")["phase"] == "fetching" and pi.ask("m")["model_version"] == "v2"
    fleet.push(model, version="v3")
    assert pi.ask("m")["model_version"] == "v3"
