"""`ntb predict`."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

import click


@click.command("predict")
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--plugin", "plugins", multiple=True, metavar="FILE.py", help="A file that the run was given."
)
@click.option("--device", default="cpu", show_default=True, help="A PyTorch device.")
def predict_command(run: Path, file: Path, plugins: Sequence[str], device: str) -> None:
    """Apply the model in the folder RUN to a new FILE, or a folder of sounds, and print CSV.

    FILE is read as the training file was, in any column order, and needs no labels. The column
    `prediction` holds class names, or values in the file's units.
    """
    from ..base.spreadsheets import as_text
    from ..trained.loading import load_model

    with contextlib.redirect_stdout(sys.stderr):  # Keep plugins' prints out of the table.
        table = load_model(run, plugins, device=device).predict(file)
    for name in table.columns:
        if table[name].dtype.kind not in "iuf":
            table[name] = table[name].map({text: as_text(text) for text in table[name].unique()})
    table.rename(columns=as_text).to_csv(sys.stdout, index=False, lineterminator="\n")
