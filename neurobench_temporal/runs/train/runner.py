"""One run from start to end: load, build, train or resume, and record."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ...base.errors import RunError, UserError
from ...base.files import PathLike
from ...contracts.rule import LearningRule
from ...plugin.registry import PluginRef
from ..config.assembly import build_network, check_fit, load_task, rehearse
from ..config.grid import as_list, expand
from ..config.settings import Settings
from ..store.folder import DamagedCheckpoint, Disk, RunFolder
from ..store.results import Result
from .outcome import receptive_field_notice, summarize
from .progress import Progress
from .training import Trainer, seed_everything


def run(
    task: PluginRef | None = None,
    plugins: Sequence[PluginRef] | PluginRef = (),
    *,
    config: PathLike | None = None,
    out: PathLike = "runs",
    data_dir: PathLike | None = None,
    match_params: bool = False,
    progress: bool = True,
    settings: Mapping[str, Any] | None = None,
    **keys: Any,
) -> Result:
    """Train and evaluate one network, as `ntb run` does, or return the run if it has finished.

    `keys` are what `--set` takes, such as `epochs=5`, `recurrent=True` or `threshold=0.3`.
    `settings` takes the same as a dictionary, for names like `"tclif.threshold"`.
    """
    listed = as_list(plugins)
    values = {**(settings or {}), **keys}
    file = Path(config) if config else None
    grid = expand(
        [task] if task else [], listed, values, file, match_params=match_params, data_dir=data_dir
    )
    if len(grid.cells) + len(grid.skipped) > 1:
        raise UserError(
            "ntb.run trains one network: name one task, and one plugin of each kind. "
            "ntb.run_grid trains several."
        )
    return execute(grid.cells[0], Path(out), data_dir, Progress(quiet=not progress))


def prepare(settings: Settings, data_dir: PathLike | None) -> Trainer:
    """The run's data, its untrained network and its optimiser."""
    task, data = load_task(settings, data_dir)
    seed_everything(settings.keys.seed, 0)
    network = build_network(settings, task, data)
    rule = settings.methods["rule"].create() if "rule" in settings.methods else LearningRule()
    return Trainer(network, rule, data, settings.keys)


def execute(
    settings: Settings,
    out: Path,
    data_dir: PathLike | None,
    progress: Progress,
    disk: Disk | None = None,
) -> Result:
    result = _finish(settings, out, data_dir, progress, disk)
    for warning in result.warnings:
        progress.say(f"Warning: {warning}")
    return result


@torch.enable_grad()
def _finish(
    settings: Settings, out: Path, data_dir: PathLike | None, progress: Progress, disk: Disk | None
) -> Result:
    with torch.random.fork_rng(devices=[]):
        trainer = prepare(settings, data_dir)
        description = trainer.data.describe()
        folder = RunFolder(out, settings, description["hash"], disk)
        if finished := folder.result():
            progress.line.introduce(settings.label(), "finished earlier")
            return finished
        progress.line.introduce(settings.label(), "")
        if notice := receptive_field_notice(trainer.network.body, trainer.data.steps):
            progress.say(notice)
        check_fit(trainer.network, trainer.data, settings.keys.batch_size)
        rehearse(trainer.network, trainer.data)
        with folder.locked():
            if finished := folder.result():  # Another process has just finished it.
                return finished
            _train(trainer, folder, progress)
            return folder.write_result(summarize(settings, trainer) | {"data": description})


def _train(trainer: Trainer, folder: RunFolder, progress: Progress) -> None:
    keys = trainer.keys
    folder.write_config()
    try:
        checkpoint = folder.read_checkpoint()
    except DamagedCheckpoint as error:
        checkpoint, aside = None, folder.set_checkpoint_aside()
        progress.say(f"Warning: {error} It is now {aside.name}, and the run starts again.")
    if checkpoint:
        trainer.restore(checkpoint)
        folder.write_history(trainer.history)
        progress.say(f"resuming after epoch {len(trainer.history)}")
    batches = trainer.data.train.batch_count(keys.batch_size)
    with progress.training(len(trainer.history), keys.epochs, batches):
        while len(trainer.history) < keys.epochs:
            try:
                row = trainer.run_epoch(progress)
            except RunError as error:
                kept = f" Epoch {len(trainer.history)} is kept in {folder.checkpoint_path}."
                advice = "Try a lower lr, or grad_clip."
                raise RunError(f"{error}{kept if trainer.history else ''} {advice}") from None
            folder.write_checkpoint(trainer.checkpoint())
            folder.write_history(trainer.history)
            progress.finish_epoch(row, trainer.network.task.metric)
