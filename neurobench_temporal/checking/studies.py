"""The checks of a study."""

from ..base.errors import UserError
from ..contracts.study import NO_METHOD
from ..runs.config.grid import expand
from .outcomes import CheckFailed, require
from .subject import Subject


def every_cell_is_a_valid_run(subject: Subject) -> str:
    cells = subject.component().cells()
    require(cells, "It has no cells.")
    for cell in cells:
        try:
            settings = {**cell.settings, **cell.quirks, "recurrent": cell.recurrent}
            methods = [] if cell.method == NO_METHOD else [cell.method]
            expand([cell.task], [*methods, *cell.plugins], settings)
        except UserError as error:
            raise CheckFailed(
                f"Table {cell.table}, {cell.method} on {cell.task}: {error}"
            ) from None
    return f"{len(cells)} cells"


CHECKS = [every_cell_is_a_valid_run]
