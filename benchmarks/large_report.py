"""Times `ntb report` over 5,000 run folders: copies of the stored run, with made-up scores."""

import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

STORED = Path(__file__).parent.parent / "tests" / "stored_runs" / "format-1"
NEURONS, RATES, STEPS, SEEDS, EPOCHS = 25, (1e-4, 1e-3, 3e-3, 1e-2, 3e-2), (100, 400), 10, 50


def fill(root: Path) -> None:
    draw = random.Random(0).uniform
    header, line, *_ = (STORED / "history.csv").read_text().splitlines()
    history = "\n".join([header, *[line] * EPOCHS, ""])
    cells = product(range(NEURONS), RATES, STEPS, (False, True), range(SEEDS))
    for number, (neuron, lr, steps, recurrent, seed) in enumerate(cells):
        result = json.loads((STORED / "result.json").read_text())
        result |= {"valid": draw(10, 90), "test": draw(10, 90)}
        result["config"] |= {"lr": lr, "recurrent": recurrent, "seed": seed}
        result["methods"]["neuron"] = f"neuron{neuron}"
        result["data"]["steps"] = steps
        folder = root / f"run-{number}"
        folder.mkdir(parents=True)
        (folder / "result.json").write_text(json.dumps(result, indent=2))
        (folder / "history.csv").write_text(history)
        shutil.copy(STORED / "checkpoint.pt", folder)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        runs = Path(scratch) / "runs"
        fill(runs)
        for format in ("text", "markdown", "csv", "latex", "html"):
            started = time.perf_counter()
            command = ["-m", "neurobench_temporal", "report", str(runs), "--format", format]
            subprocess.run([sys.executable, *command], check=True, stdout=subprocess.DEVNULL)
            print(f"{format}: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main()
