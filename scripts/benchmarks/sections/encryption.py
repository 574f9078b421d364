"""What encryption costs a device: the same model, pushed with and without `--encrypt`."""

from functools import partial
from pathlib import Path

from benchmarks.device import Device
from benchmarks.load import Job
from benchmarks.report import Goal, ratios
from benchmarks.rig import MODELDROP, Rig
from benchmarks.specimens import LARGEST, Specimen
from benchmarks.timing import interleave

_MODEL_MIB = (4, 200)
_SLICE_S, _SLICES_PER_ROUND = 0.04, 8
_NOISE = 1.05
"""Once loaded, both run the same code on the same bytes, so only noise can part them."""


def run(rig: Rig) -> None:
    key = rig.folder / "model.secret"
    rig.finish(rig.start("keygen", [*MODELDROP, "keygen", key, "--secret"]))
    # The same plan for both, since two tunings may choose differently.
    config = rig.folder / "one-thread.toml"
    config.write_text("[model.m]\nthreads = 1\nworkers = 1\n")
    for specimen in rig.specimens(LARGEST):
        for mib in _MODEL_MIB:
            rig.report.heading(f"Encryption, {specimen.name}, padded to {mib} MiB")
            with rig.scope():
                _measure(rig, specimen, rig.versions(specimen, 1, mib << 20)[0], key, config)


def _measure(rig: Rig, specimen: Specimen, path: Path, key: Path, config: Path) -> None:
    devices = {
        "plain": Device(rig, "--config", str(config)),
        "encrypted": Device(rig, "--config", str(config), "--secret", str(key)),
    }
    devices["plain"].push(path, "m", "--allow-unencrypted")
    devices["encrypted"].push(path, "m", "--encrypt", key)
    jobs = {name: Job(device.name, "m", specimen.binary_job()) for name, device in devices.items()}
    if len({rig.load.ask(job).payload[-len(specimen.output) :] for job in jobs.values()}) > 1:
        raise SystemExit("the encrypted model's output is not the plain one's")

    trips = {name: partial(rig.load.round_trip_ms, job, _SLICE_S) for name, job in jobs.items()}
    ms = interleave(trips, _SLICES_PER_ROUND * rig.options.rounds)
    starts = {name: partial(device.time_restart, [jobs[name]]) for name, device in devices.items()}
    seconds = interleave(starts, rig.options.rounds)
    for what, samples, unit, bound in (("job", ms, "ms", _NOISE), ("start", seconds, "s", 1.3)):
        rig.report.side_by_side({f"{what}, {name}": samples[name] for name in samples}, unit)
        ratio = ratios(samples["encrypted"], samples["plain"])
        rig.report.figure(f"{what}, encrypted / plain", ratio, "x", Goal("at most", bound))
