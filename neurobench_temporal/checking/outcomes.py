"""The ways in which a check does not pass."""


class CheckFailed(AssertionError):
    """Raised by a check of `ntb.checks` when a component breaks its contract."""


class NotApplicable(Exception):
    """Raised by a check of a property that the component does not claim to have."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise CheckFailed(otherwise)
