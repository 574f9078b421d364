"""The daemon and one worker, after tensor jobs. Each round is a new daemon that takes a push."""

from benchmarks import contenders, footprint
from benchmarks.device import Device
from benchmarks.environments import HAS_MLSERVER
from benchmarks.report import Goal
from benchmarks.rig import Rig
from benchmarks.specimens import SMALLEST

_JOBS = 2000
_MLSERVER_S = 1.0


def run(rig: Rig) -> None:
    for specimen in rig.specimens(SMALLEST):
        rig.report.heading(f"Memory, {specimen.name}")
        rounds = []
        for _ in range(rig.options.rounds):
            with rig.scope():
                device = Device(rig)
                rig.load.flood(device.serve(specimen), lambda count: count >= _JOBS)
                family = device.processes()
                parts = footprint.pss(family[:1]), footprint.pss(family[1:])
                rounds.append((*parts, sum(parts), footprint.pss_alone(family)))
        daemon, worker, both, alone = zip(*rounds, strict=True)
        rig.report.side_by_side({"daemon, PSS": daemon, "worker, PSS": worker}, "MiB")
        rig.report.figure("both, PSS", both, "MiB", Goal("under", 85), Goal("at most", 70))
        rig.report.figure("both, sharing no page with other programs", alone, "MiB")
        with rig.scope():
            script = contenders.tensor_script(rig, specimen, contenders.LITERT)
            rig.load.flood(script.job, lambda count: count >= _JOBS)
            rivals = {"script on LiteRT": script.process}
            if HAS_MLSERVER:
                client, rivals["MLServer"] = contenders.mlserver(rig, specimen)
                client.time(_MLSERVER_S)
            for name, process in rivals.items():
                rig.report.figure(f"{name}, likewise", [footprint.pss_alone([process])], "MiB")
