"""A hyperparameter search with Optuna, which resumes from its file of ended trials."""

import dataclasses
import functools
import json
import threading
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from ...base.checkpoints import FORMAT, check_format
from ...base.digits import score_text
from ...base.errors import RunError, UserError
from ...base.files import PathLike
from ...plugin.component import Between, Space
from ...plugin.options import as_typed
from ..config.assembly import load_task
from ..config.grid import check_steps
from ..config.settings import Settings
from ..store.files import FileAccess
from ..store.identity import folder_name
from ..train.chance import chance_scores
from ..train.progress import ProgressLine, Screen
from ..train.targets import balance_classes, chosen_metric, require_labels
from ..workers.pool import Call, Slot, run_in_pool
from .search_space import with_values
from .trial import COMPLETE, run_trial

try:
    import optuna
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
    from optuna.trial import TrialState
except ImportError:
    raise UserError('ntb tune needs Optuna. From a clone of ntb: pip install ".[tune]"') from None

_TRIALS_BEFORE_PRUNING = 5
_SHARE_OF_EPOCHS_BEFORE_PRUNING = 0.25


@dataclasses.dataclass
class Trial:
    number: int
    values: dict[str, Any]
    """The searched values: numbers for ranges, and for lists the text that `--set` takes."""
    state: str = ""
    valid: list[float] = dataclasses.field(default_factory=list)
    """The best validation score so far, after each epoch."""


class Search:
    """A search over `space` around the settings `start`, stored in a folder under `out`."""

    def __init__(
        self, start: Settings, space: Mapping[str, Space], out: Path, data_dir: PathLike | None
    ) -> None:
        self.start, self.data_dir, self.files = start, data_dir, FileAccess()
        self.space = {key: _distribution(values) for key, values in space.items()}
        start.pin_imports()
        task, data = load_task(start, data_dir)
        data = dataclasses.replace(data, test=data.valid)
        check_steps(start, task.per_step)
        self.metric = chosen_metric(task, start.keys)
        balance_classes(task, data, start.keys)  # To refuse it before there is a folder.
        require_labels(task, data, start.keys.batch_size)
        self.chance = chance_scores(task, data, start.keys.batch_size).get(self.metric.name)
        searched = data.describe()
        searched["space"] = repr(sorted(space.items()))
        self.folder = out / f"tune-{folder_name(start, searched)}"
        self.trials: dict[int, Trial] = {}
        self.lock = threading.Lock()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.study = optuna.create_study(
            direction="maximize" if self.metric.higher_is_better else "minimize",
            pruner=optuna.pruners.MedianPruner(
                _TRIALS_BEFORE_PRUNING, int(start.keys.epochs * _SHARE_OF_EPOCHS_BEFORE_PRUNING)
            ),
        )

    def run(self, budget: int, slots: Sequence[Slot], screen: Screen) -> dict[str, Any]:
        """Run until `budget` trials have ended. Write the best as a config; return its summary."""
        self.files.lock(self.folder)
        with closing(self.files), screen:
            self._restore()
            if self.trials:
                screen.say(f"resuming after {len(self.trials)} trials")
            numbers = [number for number in range(1, budget + 1) if number not in self.trials]
            ended = run_in_pool(
                lambda n, call: self._run_trial(numbers[n], call, screen),
                len(numbers),
                slots[: len(numbers)],
                lambda n, text: screen.say(f"trial {numbers[n]}: {text}"),
            )
            with closing(ended):
                for position, trial in ended:
                    if isinstance(trial, Exception):
                        screen.say(f"trial {numbers[position]}/{budget} failed")
                        raise trial
                    self._record(trial)
                    screen.say(f"trial {trial.number}/{budget}: {_describe(trial)}")
            return self._write_best(budget)

    def _run_trial(self, number: int, call: Call, screen: Screen) -> Trial:
        with self.lock:
            # Seeded by the trial's number, so that resuming does not change what is drawn.
            (seed,) = np.random.SeedSequence([self.start.keys.seed, number]).generate_state(1)
            self.study.sampler = optuna.samplers.TPESampler(seed=int(seed))
            if number == 1:
                self.study.enqueue_trial(self._starting_values())
            optuna_trial = self.study.ask(self.space)
        trial, state = Trial(number, optuna_trial.params), TrialState.FAIL
        try:
            work = functools.partial(
                run_trial, with_values(self.start, trial.values), self.data_dir
            )
            with closing(ProgressLine(screen, f"trial {number}")) as line:
                trial.state = call(work, line, _OptunaPruner(optuna_trial, trial))
            state = _state(trial)
        finally:
            self.study.tell(
                optuna_trial, trial.valid[-1] if state == TrialState.COMPLETE else None, state
            )
        return trial

    def _starting_values(self) -> dict[str, Any]:
        """Return the values of `start` that lie in the search space."""
        found: dict[str, Any] = {}
        for key, within in self.space.items():
            value = self.start.flat()[key]
            if isinstance(within, CategoricalDistribution):
                found |= {key: as_typed(value)} if as_typed(value) in within.choices else {}
            elif value is not None and within.low <= value <= within.high:
                found[key] = value
        return found

    def _restore(self) -> None:
        path = self.folder / "trials.json"
        try:
            content = json.loads(
                self.files.read(path) or json.dumps({"format": FORMAT, "trials": []})
            )
        except ValueError as error:
            raise UserError(f"{path} is damaged: {error}. Delete it to search afresh.") from None
        check_format(content, path)
        for trial in (Trial(**entry) for entry in content["trials"]):
            self.trials[trial.number] = trial
            self.study.add_trial(
                optuna.trial.create_trial(
                    state=_state(trial),
                    value=trial.valid[-1] if trial.valid else None,
                    params=trial.values,
                    distributions=self.space,
                    intermediate_values=dict(enumerate(trial.valid, 1)),
                )
            )

    def _record(self, trial: Trial) -> None:
        self.trials[trial.number] = trial
        content = {"format": FORMAT, "trials": list(map(dataclasses.asdict, self.trials.values()))}
        self.files.write(self.folder / "trials.json", json.dumps(content, indent=1).encode())

    def _write_best(self, budget: int) -> dict[str, Any]:
        # An earlier command may have had a larger budget, which must not count in a comparison.
        trials = [self.trials[number] for number in range(1, budget + 1)]
        complete = [trial for trial in trials if trial.state == COMPLETE]
        if not complete:
            raise RunError(f"All {budget} trials diverged. Search lower rates.")
        choose = max if self.metric.higher_is_better else min
        best = choose(complete, key=lambda trial: trial.valid[-1])
        settings, path = (
            with_values(self.start, best.values),
            self.folder / f"best-of-{budget}.toml",
        )
        self.files.write(path, tomli_w.dumps(settings.config()).encode())
        return {
            "metric": self.metric.name,
            "valid": best.valid[-1],
            "chance": self.chance,
            "trial": best.number,
            "trials": budget,
            "complete": len(complete),
            "values": {key: settings.flat()[key] for key in self.space},
            "config": str(path),
        }


class _OptunaPruner:
    """Records a trial's scores, and asks Optuna whether to prune it."""

    def __init__(self, optuna_trial: optuna.Trial, trial: Trial) -> None:
        self.optuna_trial, self.trial = optuna_trial, trial

    def should_continue(self, epoch: int, best_valid: float) -> bool:
        self.trial.valid.append(best_valid)
        self.optuna_trial.report(best_valid, epoch)
        return not self.optuna_trial.should_prune()


def _state(trial: Trial) -> TrialState:
    # A diverged trial counts as pruned, because the sampler ignores failed ones.
    return TrialState.COMPLETE if trial.state == COMPLETE else TrialState.PRUNED


def _distribution(space: Space) -> Any:
    if not isinstance(space, Between):
        return CategoricalDistribution([as_typed(value) for value in space])
    kind: Any = IntDistribution if isinstance(space.low, int) else FloatDistribution
    return kind(space.low, space.high, log=space.log)


def _describe(trial: Trial) -> str:
    values = " ".join(
        f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in trial.values.items()
    )
    score = f"valid {score_text(trial.valid[-1])}, " if trial.valid else ""
    return f"{score}{trial.state} after epoch {len(trial.valid)}  {values}"
