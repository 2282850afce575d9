"""One launch of a run, from its request to its exit code. `run_in` is the main path."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.config.literals import parse_duration
from lockstep.config.objects import Callback
from lockstep.config.resolved import Resolved
from lockstep.config.settings import TrainSettings
from lockstep.engine.asking import CreateTask, asked_settings, planned
from lockstep.engine.hardware.precision import training_kernels
from lockstep.engine.hardware.runtime import Runtime, computing_on, joined
from lockstep.engine.hardware.stopping import StopRequest, stopping_time
from lockstep.engine.learner import Learner
from lockstep.engine.loop import Trainer
from lockstep.engine.protocol import Task
from lockstep.engine.recorder import Recorder, described_metrics
from lockstep.engine.saving.kept_recipe import BundledRecipe, recipe_to_record, without_own_recipe
from lockstep.engine.saving.provenance import Provenance
from lockstep.engine.saving.reconcile import asked_for
from lockstep.engine.saving.resume import claimed_folder, find_checkpoint, refuse_taken_mirror
from lockstep.engine.start import check_continuity, initialize, log_summary, parameters_digest, prepare_frozen


@dataclass(frozen=True, kw_only=True)
class Request:
    given: Mapping[str, Any]  # the settings that the user or their recipe set, and no defaults
    recipe: BundledRecipe | None
    started: float  # on the monotonic clock; --max-time counts from here
    create_task: CreateTask
    on_finish: Callable[[Resolved], None]  # may add files to the run folder, which are uploaded too
    on_begin: Callable[[Task], None] = lambda _: None  # the last that may refuse the launch
    callbacks: Sequence[Callback] = ()
    keeps_outputs: bool = False  # of the served model, as a fold does


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    folder: Path
    is_complete: bool


def run_training(request: Request) -> Outcome:
    with joined() as runtime:
        return run_in(runtime, request)


def run_in(runtime: Runtime, request: Request) -> Outcome:
    with contextlib.ExitStack() as stack:
        ranks = runtime.ranks
        this_launch = TrainSettings(**request.given)
        folder = stack.enter_context(claimed_folder(this_launch, ranks))
        resumed = find_checkpoint(folder, this_launch, ranks)
        given = without_own_recipe(request.given, request.recipe, resumed)
        asked = asked_settings(given, resumed, folder=folder, runtime=runtime)
        ranks.on_main(lambda: refuse_taken_mirror(asked, folder, resumed))

        task, metric, settings, plan = planned(asked, request.create_task, runtime, resuming=resumed is not None)
        state = check_continuity(task, plan, resumed=resumed, ranks=ranks)
        data_review = ranks.on_main(lambda: task.review_data(resumed.provenance.data_review if resumed else {}))
        parameters = parameters_digest(task.network)  # before --freeze, as `check_continuity` sees it

        stack.enter_context(training_kernels(runtime.device, settings.deterministic))
        prepare_frozen(task, settings, runtime)
        if resumed is None:
            initialize(task, settings, runtime)

        stack.enter_context(computing_on(runtime.device, settings.threads))
        stop = StopRequest(ranks, _deadline(request.started, settings.max_time))
        learner = Learner(task, settings, plan=plan, runtime=runtime, stop=stop)
        if resumed:
            learner.load(resumed.folder, resumed.provenance.processes)

        # Only now does the run folder change, after everything that may refuse the launch.
        ranks.on_main(lambda: request.on_begin(task))
        all_given = asked_for(given, resumed.provenance.given if resumed else {})
        for_report = described_metrics(task, metric) | {"given": sorted(all_given)}
        provenance = Provenance(
            run_id=ranks.on_main(lambda: folder.begin(vars(settings), for_report, resumed)),
            settings=vars(settings),
            given=all_given,
            hardware=runtime.signature,
            processes=ranks.count,
            fingerprint=task.fingerprint,
            data_review=data_review,
            parameters=parameters,
            recipe=recipe_to_record(request.recipe, resumed),
            folder=str(folder.path.resolve()),
        )
        recorder = Recorder(
            task,
            settings,
            metric=metric,
            folder=folder,
            provenance=provenance,
            ranks=ranks,
            callbacks=request.callbacks,
            keeps_outputs=request.keeps_outputs or settings.fold is not None,
        )
        stack.enter_context(recorder.logging())
        log_summary(task, settings, plan=plan, runtime=runtime, resumed=resumed)
        stack.enter_context(stop)
        stack.enter_context(recorder.sending(state.step))

        # Innermost, so that the others hear of a failure before this process has finished uploading.
        with ranks.failing_together():
            trainer = Trainer(
                task, settings, plan=plan, runtime=runtime, learner=learner, recorder=recorder, state=state, stop=stop
            )
            recorder.exit_code = trainer.run(
                is_saved=ranks.broadcast(bool(resumed and folder.owns(resumed.folder))),
                files_differ=resumed is not None and data_review != resumed.provenance.data_review,
            )
        if recorder.exit_code == 0 and ranks.is_main:
            request.on_finish(settings)
        return Outcome(recorder.exit_code, folder.path, is_complete=trainer.is_complete)


def _deadline(started: float, max_time: str | None) -> float | None:
    return stopping_time(started, parse_duration(max_time)) if max_time else None
