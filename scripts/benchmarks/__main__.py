"""The command line of `scripts/bench`."""

import argparse
import signal
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.environments import HAS_MLSERVER, HAS_TFLITE
from benchmarks.report import Report
from benchmarks.rig import CPUS, SCRIPTS, Options, Rig

SECTIONS = {
    "round-trip": "one job at a time, against the limit, plain scripts and MLServer",
    "throughput": "16 jobs in flight, against plain scripts and bare interpreters",
    "sharing": "two busy models that lend cores, against a fixed division",
    "tuning": "the device's choice, against a sweep of every plan",
    "pictures": "a 1080p JPEG to its label, against a Pillow script",
    "sound": "ten times the length of a sound, in time and memory",
    "detector": "a 1080p JPEG to its boxes, against Ultralytics' predict",
    "camera": "the CPU from 1080p H.264 to boxes, against an OpenCV and LiteRT loop",
    "camera-age": "the age of a camera's results over ten minutes",
    "memory": "the daemon and one worker",
    "swap": "p99 at half load during an update, against steady p99",
    "push": "from push to the new version's first answer",
    "bundle": "the peak memory of --out, sign, import and export on a 200 MB release",
    "start": "from start to first answer",
    "encryption": "an encrypted model's jobs and start, against the same model in plain",
    "idle": "the CPU that an idle device takes",
    "scaling": "ten times the job size, and ten times the models",
    "runtimes": "TVM, MNN and the race between them",
    "real-models": "TVM against the fastest of five runtimes, on the models that users bring",
    "soak": "growth of memory over many jobs and swaps",
}
_LAST_LINES = 10


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("expected 1 or more")
    return int(text)


def _parse() -> tuple[list[str], Options]:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Measure modeldrop against its goals. Exits 1 if one is missed.",
        epilog="sections:\n" + "".join(f"  {name:<12}{text}\n" for name, text in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help="default: all")
    add("--model", action="append", default=[], help="only this model; repeatable")
    corpus = SCRIPTS.parents[1] / "shared" / "corpus"
    add("--corpus", type=Path, default=corpus, metavar="DIR", help="default: ../shared/corpus")
    kept = "keeps the ONNX exports of real-models (default: .speed-set)"
    add("--speed-set", type=Path, default=SCRIPTS.parent / ".speed-set", metavar="DIR", help=kept)
    add("--rounds", type=_count, default=5, metavar="N", help="for each figure (default: 5)")
    add("--jobs", type=_count, default=1_000_000, metavar="N", help="the soak's (default: 1000000)")
    given = parser.parse_args()
    if unknown := [name for name in given.sections if name not in SECTIONS]:
        parser.error(f"no section {unknown[0]}: choose from {', '.join(SECTIONS)}")
    options = Options(
        given.corpus.resolve(), given.model, given.rounds, given.jobs, given.speed_set.resolve()
    )
    return given.sections or list(SECTIONS), options


def _run(section: str, options: Options, report: Report) -> None:
    with tempfile.TemporaryDirectory(prefix="modeldrop-bench-") as folder:
        rig = Rig(Path(folder), options, report)
        try:
            with rig.scope():
                rig.open()
                import_module(f"benchmarks.sections.{section.replace('-', '_')}").run(rig)
        except SystemExit:
            for log in sorted(rig.folder.glob("*.log")):
                for line in log.read_text(errors="replace").splitlines()[-_LAST_LINES:]:
                    print(f"{log.stem}: {line}", file=sys.stderr)
            raise


def main() -> None:
    sections, options = _parse()
    # However we are told to stop, the children must stop too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    report = Report()
    print(f"{CPUS} CPU(s). Each figure is a median, with the range of its samples.")
    for rival, present in (("tflite-runtime", HAS_TFLITE), ("MLServer", HAS_MLSERVER)):
        if not present:
            print(f"{rival} does not install on this Python, so its goals are not measured.")
    for section in sections:
        _run(section, options, report)
    print(f"\nGoals met: {report.met}. Missed: {len(report.missed)}.", *report.missed, sep="\n  ")
    sys.exit(1 if report.missed else 0)


try:
    main()
except KeyboardInterrupt:
    sys.exit(130)
