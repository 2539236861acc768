"""The version of the contracts. It rises only when a change would break published plugins."""

from ..base.errors import UserError

CONTRACT = 1


def require_contract(version: int) -> None:
    """Call this first in a plugin's module, with the `ntb.CONTRACT` that it was written for."""
    if version != CONTRACT:
        outdated = "neurobench-temporal" if version > CONTRACT else "the plugin"
        raise UserError(
            f"It was written for plugin contract {version}, and this release has contract "
            f"{CONTRACT}. Upgrade {outdated}."
        )
