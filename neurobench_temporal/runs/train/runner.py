"""One run from start to end: load, build, train or resume, and record."""

import dataclasses
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ...base.checkpoints import CHECKPOINT_FILE, DamagedCheckpoint, load_checkpoint
from ...base.devices import forked_random
from ...base.errors import RunError, UserError
from ...base.files import PathLike
from ...contracts.rule import LearningRule
from ...datasets.display import paragraphs
from ...plugin.listeners import ListenerRef
from ...plugin.registry import PluginRef
from ..config.assembly import build_network, check_fit, fit_encoder, load_task, try_samples
from ..config.folds import runs_of
from ..config.grid import as_list, check_steps, expand
from ..config.settings import Settings, Source, resolve
from ..config.stored import stored_settings
from ..store.files import FileAccess
from ..store.folder import RunFolder
from ..store.folds import mean_over
from ..store.results import Result
from .outcome import receptive_field_notice, summarize
from .progress import Progress
from .targets import require_labels
from .training import Trainer, seed_everything
from .transfer import start_notice, take_weights


def run(
    task: PluginRef | None = None,
    plugins: Sequence[PluginRef] | PluginRef = (),
    *,
    config: PathLike | None = None,
    out: PathLike = "runs",
    data_dir: PathLike | None = None,
    match_params: bool = False,
    progress: bool = True,
    log_to: Sequence[ListenerRef] | ListenerRef = (),
    settings: Mapping[str, Any] | None = None,
    **keys: Any,
) -> Result:
    """Train and evaluate one network, as `ntb run` does, or return the run if it has finished.

    `keys` are what `--set` takes, such as `epochs=5`, `recurrent=True` or `threshold=0.3`.
    `settings` takes the same as a dictionary, for names like `"tclif.threshold"`, and `config` as
    a TOML file. `task` is a name, a class or the path of your data, and each of `plugins` is a
    name, a class or a Python file. The run's folder is made under `out`. With `folds=K` the
    result holds the mean scores of K runs, and their own results in `folds`. `log_to` names
    plugins that are told about each epoch, such as `"tensorboard"`.

    Raises `UserError` for a mistake in the arguments, and `RunError` if training fails.

    Example:
        result = ntb.run("binary-adding", ["tclif"], epochs=1, lr=0.002)
        print(result.test, result.folder)
    """
    listed = as_list(plugins)
    values = {**(settings or {}), **keys}
    file = Path(config) if config else None
    grid = expand(
        [task] if task else [],
        listed,
        values,
        file,
        match_params=match_params,
        data_dir=data_dir,
        by_data=True,
    )
    if len(grid.cells) + len(grid.skipped) > 1:
        raise UserError(
            "ntb.run trains one network: name one task, and one plugin of each kind. "
            "ntb.run_grid trains several."
        )
    shown = Progress(quiet=not progress, log_to=log_to)
    for note in grid.notes:
        shown.say(note)
    runs = runs_of(grid.cells[0])
    return as_one([execute(own, Path(out), data_dir, shown, FileAccess()) for own in runs])


def as_one(folds: Sequence[Result]) -> Result:
    """Return a single run's result, or the mean of several folds, in the folder that holds them."""
    return folds[0] if len(folds) == 1 else Result(mean_over(folds), folds[0].folder.parent)


def resume(
    path: Path, plugins: Sequence[PluginRef], data_dir: PathLike | None, log_to: ListenerRef = ()
) -> Result:
    """Continue the run in a folder under today's code, or return it if it has finished."""
    progress, files = Progress(log_to=log_to), FileAccess()
    if finished := files.result(path):
        progress.line.introduce(str(path), "finished earlier")
        return _after_warnings(finished, progress)
    checkpoint = load_checkpoint(path)
    settings = stored_settings(checkpoint["config"], plugins, checkpoint.get("init_from"))
    # Resolving the same values again finds the published cell that they repeat.
    methods = {kind: choice.component for kind, choice in settings.methods.items()}
    resolved = resolve(settings.task.component, methods, [Source("", settings.flat())])
    settings = dataclasses.replace(settings, published=resolved.published)
    return _after_warnings(
        _finish(settings, path.parent, data_dir, progress, files, path), progress
    )


def prepare(settings: Settings, data_dir: PathLike | None) -> Trainer:
    """Load a run's data, and build its untrained network and optimiser."""
    settings.pin_imports()
    task, data = load_task(settings, data_dir)
    check_steps(settings, task.per_step)
    seed_everything(settings.keys.seed, 0)
    network = build_network(settings, task, data)
    fit_encoder(network, data.train)
    if settings.start and settings.start.weights:  # A stored run has weights of its own by now.
        take_weights(network, settings, data)
    rule = settings.methods["rule"].create() if "rule" in settings.methods else LearningRule()
    return Trainer(network, rule, data, settings.keys)


def execute(
    settings: Settings, out: Path, data_dir: PathLike | None, progress: Progress, files: FileAccess
) -> Result:
    """Train the run with these settings in its folder under `out`, unless it has finished."""
    return _after_warnings(_finish(settings, out, data_dir, progress, files), progress)


def _after_warnings(result: Result, progress: Progress) -> Result:
    for warning in result.warnings:
        progress.say(f"Warning: {warning}")
    return result


@torch.enable_grad()
def _finish(
    settings: Settings,
    out: Path,
    data_dir: PathLike | None,
    progress: Progress,
    files: FileAccess,
    path: Path | None = None,
) -> Result:
    with forked_random():
        trainer = prepare(settings, data_dir)
        folder = RunFolder(out, settings, trainer.data.describe(), files)
        folder.path = path or folder.path
        for paragraph in paragraphs(settings.task_name, folder.data) if trainer.data.schema else ():
            progress.line.say_once(paragraph)
        if finished := folder.result():
            progress.line.introduce(settings.label(), "finished earlier")
            return finished
        progress.line.introduce(settings.label(), "")
        steps = trainer.network.body_steps(trainer.data.steps)
        if notice := receptive_field_notice(trainer.network.body, steps):
            progress.say(notice)
        check_fit(trainer.network, trainer.data, settings.keys.batch_size)
        require_labels(trainer.network.task, trainer.data, settings.keys.batch_size)
        try_samples(trainer.network, trainer.data)
        with folder.locked():
            if finished := folder.result():  # Another process has just finished it.
                return finished
            _restore(trainer, folder, progress)
            _train(trainer, folder, progress)
            return folder.write_result(summarize(settings, trainer))


def _restore(trainer: Trainer, folder: RunFolder, progress: Progress) -> None:
    """Load the folder's checkpoint. Without one, name any run that differs only in its code."""
    try:
        checkpoint = folder.read_checkpoint()
    except DamagedCheckpoint as error:
        checkpoint, aside = None, folder.set_checkpoint_aside()
        progress.say(f"Warning: {error} It is now {aside.name}, and the run starts again.")
    if checkpoint is None:
        if earlier := folder.with_other_code():
            path, is_finished = earlier
            advice = f" To continue that run instead: ntb resume {shlex.quote(str(path))}"
            note = f"Note: {path} has the same settings but other code, so this run starts afresh."
            progress.say(note if is_finished else note + advice)
        return
    if changes := folder.changes_in_data(checkpoint):
        raise UserError(
            f"The data differ from those that {folder.path} was trained on, in "
            f"{', '.join(changes)}. Restore them, or start a new run with `ntb run`."
        )
    if "data" not in checkpoint:
        progress.say("Warning: this run is too old to record its data, so they are not checked.")
    try:
        trainer.restore(checkpoint)
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"The checkpoint in {folder.path} does not fit the network that its plugins build "
            f"now. Start a new run with `ntb run`. {' '.join(str(error).split())}"
        ) from None
    _publish(trainer, folder, progress, is_new=folder.epochs_done() < len(trainer.history))
    progress.say(f"resuming after epoch {len(trainer.history)}")


def _publish(trainer: Trainer, folder: RunFolder, progress: Progress, *, is_new: bool) -> None:
    """Write the history. Listeners come first, so that its length says what they have been told."""
    if is_new:
        progress.line.tell_listeners(folder.path, folder.config, trainer.history)
    folder.write_history(trainer.history)


def _train(trainer: Trainer, folder: RunFolder, progress: Progress) -> None:
    keys = trainer.keys
    folder.write_config()
    if folder.settings.start and not trainer.history:
        progress.line.log(start_notice(folder.settings, trainer.data))
    batches = trainer.data.train.batch_count(keys.batch_size)
    with progress.training(len(trainer.history), keys.epochs, batches):
        while not trainer.is_finished:
            try:
                row = trainer.run_epoch(progress)
            except RunError as error:
                kept = f" Epoch {len(trainer.history)} is kept in {folder.path / CHECKPOINT_FILE}."
                raise RunError(f"{error}{kept if trainer.history else ''}") from None
            folder.write_checkpoint(trainer.checkpoint())
            _publish(trainer, folder, progress, is_new=True)
            progress.finish_epoch(row, trainer.metric.name)
    if len(trainer.history) < keys.epochs:
        best, last = trainer.best["epoch"], len(trainer.history)
        progress.line.log(f"stopping after epoch {last}: epoch {best} is still the best")
