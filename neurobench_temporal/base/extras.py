"""Importing the packages of optional extras."""

import importlib
from typing import Any

from .errors import UserError


def import_extra(module: str, extra: str) -> Any:
    """Import and return a module that one of ntb's optional extras installs.

    Raises a `UserError` with the remedy if the module is missing or fails to import.

        soundfile = ntb.import_extra("soundfile", "audio")
    """
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f'This needs {package} ({error}). From a clone of ntb: pip install ".[{extra}]"'
        ) from None
    except Exception as error:  # A compiled library that cannot load raises almost any type.
        raise UserError(
            f"{package} is installed, but fails to import ({type(error).__name__}: {error}). "
            "Reinstall it. If it is or uses torchvision or torchaudio, their build must match "
            "PyTorch's, CPU or CUDA: reinstall all three with one command from pytorch.org."
        ) from error
