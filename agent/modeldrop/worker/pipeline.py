"""From a decoded job to its outputs and its answer: the user's code, the model, and the task."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.recipe import Recipe
from modeldrop.runtimes.base import DTYPES, Array, Tensors
from modeldrop.worker import ipc, tasks, tensors
from modeldrop.worker.decode.request import DecodedRequest, Decoder
from modeldrop.worker.decode.windows import Slider, Window
from modeldrop.worker.runner import Runner, join
from modeldrop.worker.segments import FrameClassification, Segments, make_sound_task
from modeldrop.worker.selection import Selector
from modeldrop.worker.synthetic import seeded_inputs
from modeldrop.worker.tasks.base import Labels, Task
from modeldrop.worker.tasks.embedding import Embedding

if TYPE_CHECKING:
    from modeldrop.worker.user_code import Job, UserCode

Answer = dict[str, Any] | None


class Pipeline:
    def __init__(
        self,
        runner: Runner,
        decoder: Decoder,
        recipe: Recipe,
        labels: Labels,
        code: "UserCode | None",
        limits: ipc.Limits,
    ) -> None:
        self.runner, self.decoder, self.code = runner, decoder, code
        self._recipe, self._labels, self._limits = recipe, labels, limits
        self._signature = decoder.defaults.signature
        # A model's window is a waveform, unless the user's code makes something else of it.
        self._waveform = None if code and code.prepares else decoder.windowing
        self.infer_s = 0.0
        """The time that the last job spent in the model."""
        trial = self._warm_up()
        self.task: Task | None
        if code and code.interprets:
            if recipe.task:
                raise Rejected(
                    Code.BAD_RECIPE, "the code has interpret, so task has no use: drop it"
                )
            self.task = None
        elif recipe.sound:
            self.task = make_sound_task(recipe, labels, self._signature, trial)
        else:
            geometry = decoder.picture.geometry
            self.task = tasks.make_task(recipe, labels, self._signature, geometry, trial)
        self._selector = Selector(recipe, self.task)
        self._only_tensors = not (self.task or code or recipe.sound)

    def _warm_up(self) -> Tensors:
        """The first run packs weights and faults pages in, which no job should wait for."""
        job = self.seeded(0)
        try:
            return self.runner.run(job.inputs, job.options)
        except Rejected:
            # A healthy model may refuse made-up input. Judging it is the samples' business.
            return {
                spec.name: np.zeros(tensors.smallest(spec.shape), DTYPES[spec.datatype])
                for spec in self._signature.outputs
            }

    def seeded(self, seed: int) -> DecodedRequest:
        """Made-up inputs of the model itself, which the user's code never sees."""
        job, signature = DecodedRequest(), self._signature
        if self._waveform and (spec := self._waveform.narrowed_input()):
            signature = replace(signature, inputs=(spec,))
        job.options = self.decoder.defaults
        job.inputs = seeded_inputs(signature, self.decoder.picture.geometry, seed)
        return job

    def run(self, job: DecodedRequest, runner: Runner | None = None) -> tuple[Tensors, Answer]:
        """The outputs are valid until the next call. `runner` stands in for the release's own."""
        runner, options = runner or self.runner, job.options
        # The recipe speaks of the default signature only.
        if self._only_tensors or options.signature is not self._signature:
            started = time.perf_counter()
            outputs = runner.run(job.inputs, options)
            self.infer_s = time.perf_counter() - started
            return outputs, None
        if self._waveform and self._waveform.context and job.inputs and job.payload:
            job.sound = self._waveform.new_samples(job.inputs)
        if job.sound:
            return self._listen(job, runner)
        inputs, seen = self.prepare(job, None) if self.code else (job.inputs, None)
        started = time.perf_counter()
        outputs = runner.run(inputs, options)
        self.infer_s = time.perf_counter() - started
        if self.task is None and seen is None:
            return outputs, None
        return outputs, self._answer(job, self._task_for(job), inputs, outputs, seen)

    def prepare(self, job: DecodedRequest, window: Window | None) -> tuple[Tensors, "Job | None"]:
        """The model's inputs, and the job as the user's code sees it."""
        inputs = self._waveform.inputs(window) if window and self._waveform else job.inputs
        if self.code is None or job.payload is None:
            return inputs, None
        seen = self.code.job(job, window, self._labels, self._limits["max_picture_pixels"])
        if self.code.prepares:
            inputs = self.code.prepare(seen, self._signature)
            tensors.check_size(
                sum(a.nbytes for a in inputs.values()), self._limits["max_tensor_bytes"]
            )
        return inputs, seen

    def _task_for(self, job: DecodedRequest) -> Task | None:
        selection = job.options.selection
        return (
            self._selector.narrowed(self.task, selection) if self.task and selection else self.task
        )

    def _answer(
        self,
        job: DecodedRequest,
        task: Task | None,
        inputs: Tensors,
        outputs: Tensors,
        seen: "Job | None",
    ) -> Answer:
        if job.payload is None and isinstance(task, Embedding):
            return None  # Made-up tokens are all padding, and only their outputs are compared.
        if task:
            for array in inputs.values():
                if array.size:
                    return tasks.answer(task, inputs, outputs, job.placement)
            return {"predictions": []}
        if not (seen and self.code and self.code.interprets):
            return None
        answer = self.code.interpret(outputs, seen, self._signature)
        answer["predictions"] = self._selector.among(answer["predictions"], job.options.selection)
        return answer

    def _listen(self, job: DecodedRequest, runner: Runner) -> tuple[Tensors, Answer]:
        windowing, sound, task = self.decoder.windowing, self._recipe.sound, self._task_for(job)
        assert windowing and sound and job.sound
        answers = bool(task or (self.code and self.code.interprets))
        segments = Segments(sound.combine, self._limits["max_result_bytes"])
        keeps = not (answers and job.from_file) or job.options.outputs_named
        kept = _Joined(job, self._limits["max_tensor_bytes"])
        self.infer_s, answer = 0.0, None
        with runner.steps(job.options) as sequence:
            if windowing.length and (sequence.slider or not sequence.ends_with_job):
                sequence.slider = sequence.slider or Slider(windowing)
                windows = sequence.slider.windows(job.sound, sequence.ends_with_job)
            else:
                windows = windowing.windows(job.sound)
            for window in windows:
                inputs, seen = self.prepare(job, window)
                started = time.perf_counter()
                outputs = runner.step(sequence, inputs, self._signature)
                self.infer_s += time.perf_counter() - started
                if keeps:
                    kept.add(outputs)
                if isinstance(task, FrameClassification):
                    segments.add_scores(window, task, outputs)
                elif answer := self._answer(job, task, inputs, outputs, seen):
                    segments.add(window, answer)
        if not answers:
            return kept.outputs(), None
        # What the user's code says of a sound that is one window is the answer for the whole.
        own = answer if answer and self.code and not task and segments.count == 1 else {}
        return kept.outputs(), segments.answer(task) | own


class _Joined:
    """The outputs that a job asks for, joined over its windows as they are for a batch."""

    def __init__(self, job: DecodedRequest, limit_bytes: int) -> None:
        self._specs = [spec for spec, _ in job.options.outputs]
        self._parts: dict[str, list[Array]] = {spec.name: [] for spec in self._specs}
        self._room_bytes = limit_bytes

    def add(self, outputs: Tensors) -> None:
        for name, parts in self._parts.items():
            parts.append(outputs[name])
            self._room_bytes -= outputs[name].nbytes
        if self._room_bytes < 0:
            raise Rejected(
                Code.RESULT_TOO_LARGE,
                "the outputs of the sound's windows are too large: send it in parts",
            )

    def outputs(self) -> Tensors:
        empty = {spec.name: np.empty(0, DTYPES[spec.datatype]) for spec in self._specs}
        return {
            name: join(name, parts) if len(parts) > 1 else [*parts, empty[name]][0]
            for name, parts in self._parts.items()
        }
