"""The manual's commands and code run, on shrunken settings, and its generated pages are current."""

import re
import runpy
import shlex
import sys
import types
from pathlib import Path

import pytest

from neurobench_temporal.runs.config import grid
from neurobench_temporal.runs.config.settings import Source
from neurobench_temporal.runs.workers import pool

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LARGE_GRIDS = ("results.md", "studies.md")
SIZES = {"steps": 12, "train_size": 8, "valid_size": 4, "test_size": 4, "batch_size": 4}
BLOCK = re.compile(
    r'^(?P<skip><!-- not run: .+ -->\n\n?)?```(?P<kind>\w*)(?: title="(?P<file>.+)")?\n'
    r"(?P<text>(?s:.*?))^```$",
    re.MULTILINE,
)


@pytest.fixture
def shrunken(monkeypatch):
    resolve = grid.resolve

    def resolve_small(task, methods, given):
        depth = len(resolve(task, methods, given).keys.hidden)
        small = {"epochs": 1, "hidden": (8,) * depth, **({} if task.name == "own-data" else SIZES)}
        return resolve(
            task, methods, [Source("", {"backend": "torch"}), *given, Source("test", small)]
        )

    monkeypatch.setattr(grid, "resolve", resolve_small)
    monkeypatch.setattr(pool._Pool, "run_on_workers", lambda self, slots: self.run_in_process())


def write_files_that_pages_refer_to(folder):
    (folder / "examples").symlink_to(ROOT / "examples")
    tutorial = BLOCK.search((ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8"))
    (folder / "my_neuron.py").write_text(tutorial["text"])
    rows = [f"{'walk' if n % 2 else 'run'},{n % 2},{n % 3},{n % 5}" for n in range(40)]
    (folder / "walks.csv").write_text("\n".join(["label,t0,t1,t2", *rows]))


def run_line(line, cli):
    repeats = 1 if " reproduce " in line else 2
    line = re.sub(r"--(seeds|trials) \d+", rf"--\1 {repeats}", line)
    line = line.replace("all-neurons", "lif --plugin spsn")
    command, _, output = line.partition(" > ")
    words = shlex.split(command, comments=True)[1:]
    result = cli("", *(str(next(Path().glob(w))) if "*" in w else w for w in words))
    if result.exit_code == 2 and 'pip install ".[' in result.stderr:
        pytest.skip(result.stderr.strip())  # The line needs an extra that is not installed.
    assert result.exit_code == 0, f"{line}\n{result.stderr}"
    if output:
        Path(output).write_text(result.stdout)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in LARGE_GRIDS))
        for page in PAGES
        if re.search("^```(sh|python)", page.read_text("utf-8"), re.MULTILINE)
    ],
)
def test_the_commands_and_code_of_a_page_run(page, cli, shrunken, tmp_path, monkeypatch, request):
    blocks = [block for block in BLOCK.finditer(page.read_text("utf-8")) if not block["skip"]]
    if any(re.search(r"mnist|ptb|ntb data +#", block["text"]) for block in blocks):
        request.getfixturevalue("real_data")
    write_files_that_pages_refer_to(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
    exec("import torch, neurobench_temporal as ntb", vars(module))
    for block in blocks:
        if block["file"]:
            Path(block["file"]).write_text(block["text"], encoding="utf-8")
        elif block["kind"] == "python":
            if "import tonic" in block["text"]:
                pytest.importorskip("tonic", reason="needs the extra events")
            if "from spikingjelly" in block["text"]:
                pytest.importorskip("spikingjelly", reason="needs the extra spikingjelly")
            exec(compile(block["text"], page.name, "exec"), vars(module))
        elif block["kind"] == "sh":
            for line in re.findall(r"(?:^|/)(ntb .*)", block["text"], re.MULTILINE):
                run_line(line, cli)


def test_relative_links_and_anchors_exist():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(
            r"\]\((?!http)([^)# ]*)#?([\w-]*)\)", page.read_text("utf-8")
        ):
            target = page.parent / file if file else page
            headings = re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken


def test_generated_pages_are_up_to_date():
    for path, text in runpy.run_path(ROOT / "docs" / "generate.py")["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "run python docs/generate.py"
