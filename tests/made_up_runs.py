"""Results with chosen scores and settings, for the tests of reports."""

import copy
import csv
import io
import json

from places import TESTS

import neurobench_temporal as ntb

STORED = TESTS / "stored_runs" / "format-1"
RESULT = json.loads((STORED / "result.json").read_text())


def record(neuron="lif", test=50.0, *, steps=12, data=None, top=None, **config):
    made = copy.deepcopy(RESULT) | {"test": test, "valid": test, "source": "c0de"} | (top or {})
    made["config"] |= config
    made["methods"] = made["methods"] | {"neuron": neuron} if neuron else {"architecture": "lstm"}
    made["data"] |= {"steps": steps} | (data or {})
    return made


def table(name, runs, **options):
    """Return the rows of one table's CSV."""
    return list(csv.DictReader(io.StringIO(ntb.report(runs, **options).render("csv", name))))
