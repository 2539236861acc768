"""Adds finished runs to the results that come with ntb. A run replaces one of the same settings."""

import json
from pathlib import Path
from typing import Any

import click

from neurobench_temporal.runs.config.keys import RunKeys
from neurobench_temporal.runs.store.results import finished_runs
from ntb_plugins.paper import Paper

# The code's digests are left out, so that seeds from different revisions are averaged.
_KEPT = (
    "format methods metric higher_is_better valid test test_best best_epoch published parameters "
    "unit chance"
)


def as_baseline(result: Any, note: str) -> dict[str, Any]:
    config = RunKeys().model_dump(mode="json") | result["config"]
    return {key: result.get(key) for key in _KEPT.split()} | {
        "config": config | {"init_from": Path(config["init_from"]).name},
        "energy": {key: result["energy"][key] for key in ("nj_per_step", "paper_nj_per_step")},
        "data": {key: result["data"][key] for key in ("hash", "steps", "sizes", "caveat")},
        "warnings": result["warnings"],
        "label": f"baseline, {note}" if note else "baseline",
    }


def settings_of(record: dict[str, Any]) -> str:
    """A record that is older than a key was trained with that key's default."""
    return json.dumps(RunKeys().model_dump(mode="json") | record["config"], sort_keys=True)


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--note", default="", help="What sets these runs apart, for their label.")
def main(folders: tuple[Path, ...], note: str) -> None:
    file, problems = Paper().baselines(), list[str]()
    records = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]
    latest = {settings_of(record): record for record in records}
    for run in finished_runs(list(folders), problems):
        record = as_baseline(run, note)
        if not note and (earlier := latest.get(settings_of(record))):
            record["label"] = earlier["label"]
        latest[settings_of(record)] = record
    lines = sorted(json.dumps(record, separators=(",", ":")) + "\n" for record in latest.values())
    file.write_text("".join(lines), encoding="utf-8")
    click.echo("\n".join([*problems, f"{len(lines)} results"]))


if __name__ == "__main__":
    main()
