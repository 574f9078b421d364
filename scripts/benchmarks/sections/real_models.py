"""TVM against the fastest of five other runtimes, on the models that users bring."""

import json
import statistics
import subprocess
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import contenders, real_models
from benchmarks.real_models import MODELS, RealModel
from benchmarks.report import Goal, ratios
from benchmarks.rig import CPUS, MODELDROP, Rig
from benchmarks.specimens import apart
from benchmarks.timing import interleave

_THREADS = (1, 2)[:CPUS]
_SLICE_S, _SLICES_A_ROUND, _SPIN_S = 0.15, 2, 0.03
_MOST_APART = {False: 0.002, True: 0.1}
"""By whether the model is quantised. A device allows its variants as much."""
_PEER_MOST_APART = 0.3
_GOALS = {False: 0.75, True: 0.95}
_TITLES = {
    "litert": "LiteRT",
    "onnx": "ONNX Runtime",
    "tvm": "TVM",
    "mnn": "MNN",
    "openvino": "OpenVINO",
    "ncnn": "ncnn",
}


class _Outcome(NamedTuple):
    model: RealModel
    shares: dict[int, float]
    """TVM's time over the fastest peer's, by threads."""


def run(rig: Rig) -> None:
    chosen = [model for model in MODELS if model.name in (rig.options.models or [model.name])]
    if not chosen:
        message = f"--model names none of the real models: {', '.join(m.name for m in MODELS)}"
        # The name may be meant for another section.
        if all((rig.options.corpus / f"models/{n}.tflite").exists() for n in rig.options.models):
            return rig.report.heading(message)
        raise SystemExit(message)
    outcomes = []
    for model in chosen:
        rig.report.heading(f"Real models, {model.name}")
        with rig.scope():
            if shares := _measure(rig, model):
                outcomes.append(_Outcome(model, shares))
    return _sum_up(rig, chosen, outcomes)


def _measure(rig: Rig, model: RealModel) -> dict[int, float]:
    """Empty if TVM cannot compile it."""
    (folder := rig.folder / model.name).mkdir()
    exported, exports = (
        real_models.locate(rig, model),
        rig.corpus_file("../exports/pets.jpg").parent,
    )
    source = apart(real_models.prepare, model, exported, exports, folder)
    if not (built := _compile(rig, source, folder / "model.tvm")):
        return {}
    _judge_library(rig, model, source, built)
    own = "onnx" if source.suffix == ".onnx" else "litert"
    files = {own: source, "tvm": Path(built["file"]), "openvino": source}
    kept = rig.options.speed_set / "peers" / f"{model.name}-{exported.stat().st_mtime_ns}"
    files |= real_models.for_peers(source, kept)
    probes = {}
    for runtime, path in files.items():
        probes |= _start(rig, model, runtime, path, folder / f"{own}-1.npz")

    def median_ms(probe: contenders.Probe) -> float:
        # The last contender's threads may still be spinning.
        time.sleep(_SPIN_S)
        return probe.time(_SLICE_S).median_ms

    timers = {key: partial(median_ms, probe) for key, probe in probes.items()}
    times = interleave(timers, _SLICES_A_ROUND * rig.options.rounds)
    return {
        threads: _compare(rig, {r: ms for (r, n), ms in times.items() if n == threads}, threads)
        for threads in _THREADS
    }


def _compile(rig: Rig, source: Path, out: Path) -> dict[str, Any] | None:
    command = [*MODELDROP, "compile", source, "--to", "tvm", "-o", out, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        rig.report.note(f"No TVM: {_last_line(done.stderr)}")
        return None
    return dict(json.loads(done.stdout))


def _last_line(text: str) -> str:
    return "".join(text.strip().splitlines()[-1:])[:300]


def _judge_library(rig: Rig, model: RealModel, source: Path, built: dict[str, Any]) -> None:
    when = " (timed when cached)" if built["cached"] else ""
    goals = [Goal("under", 30)] if model.name.startswith("yolo") else []
    rig.report.figure(f"compile, with its check{when}", [built["seconds"]], "s", *goals)
    checked = [built["inputs_checked"]]
    rig.report.figure("agrees with the source on", checked, "inputs", Goal("at least", 1))
    size = Path(built["file"]).stat().st_size / source.stat().st_size
    goals = [Goal("at most", 1.5)] if model.is_quantised else []
    rig.report.figure("the library's size / the source's", [size], "x", *goals)


def _start(
    rig: Rig, model: RealModel, runtime: str, path: Path, reference: Path
) -> dict[tuple[str, int], contenders.Probe]:
    """A process for each number of threads. None of a peer that fails, or answers wrongly."""
    answers = {threads: reference.with_name(f"{runtime}-{threads}.npz") for threads in _THREADS}
    tensor = reference.with_name("input.npy")
    if not path.exists():
        rig.report.note(f"No {_TITLES[runtime]}: its converter fails on this model")
        return {}
    try:
        probes = {
            (runtime, threads): contenders.peer(rig, runtime, path, threads, tensor, answer)
            for threads, answer in answers.items()
        }
    except SystemExit:
        if runtime not in ("openvino", "ncnn", "mnn"):
            raise
        said = (rig.folder / "peer.log").read_text(errors="replace")
        rig.report.note(f"No {_TITLES[runtime]}: {_last_line(said)}")
        return {}
    distance = max(apart(real_models.distance, model, reference, a) for a in answers.values())
    if runtime == "tvm":
        goal = Goal("at most", _MOST_APART[model.is_quantised])
        rig.report.figure("distance from the source's answer to a real job", [distance], "", goal)
    elif not distance <= _PEER_MOST_APART:
        rig.report.note(f"No {_TITLES[runtime]}: its answer is {distance:.0%} from the source's")
        return {}
    return probes


def _compare(rig: Rig, times: dict[str, list[float]], threads: int) -> float:
    named = {f"{_TITLES[runtime]}, {threads} thread(s)": ms for runtime, ms in times.items()}
    rig.report.side_by_side(named, "ms")
    fastest = min(times.keys() - {"tvm"}, key=lambda runtime: statistics.median(times[runtime]))
    shares = ratios(times["tvm"], times[fastest])
    name = f"TVM / the fastest peer, {_TITLES[fastest]}, {threads} thread(s)"
    rig.report.figure(name, shares, "x", Goal("at most", 1.25))
    return statistics.median(shares)


def _sum_up(rig: Rig, chosen: list[RealModel], outcomes: list[_Outcome]) -> None:
    rig.report.heading(f"Real models, over {len(chosen)} of {len(MODELS)}")
    rig.report.figure("TVM compiles", [len(outcomes)], "models", Goal("at least", len(chosen)))
    for is_quantised, kind in ((False, "float"), (True, "quantised")):
        alike = [each for each in outcomes if each.model.is_quantised == is_quantised]
        for threads in _THREADS if alike else ():
            shares = [each.shares[threads] for each in alike]
            rig.report.figure(
                f"{len(alike)} {kind}, {threads} thread(s), geometric mean",
                shares,
                "x",
                Goal("at most", _GOALS[is_quantised]),
                value=statistics.geometric_mean(shares),
            )
