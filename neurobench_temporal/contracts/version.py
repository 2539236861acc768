"""The version of the contracts. It rises only when a change would break published plugins."""

from ..base.errors import UserError

CONTRACT = 1
"""The version of the plugin contracts that this release implements."""


def require_contract(version: int) -> None:
    """Raise a `UserError` unless `version` is `ntb.CONTRACT`. A plugin's module calls it first."""
    if version != CONTRACT:
        outdated = "neurobench-temporal" if version > CONTRACT else "the plugin"
        raise UserError(
            f"It was written for plugin contract {version}, and this release has contract "
            f"{CONTRACT}. Upgrade {outdated}."
        )
