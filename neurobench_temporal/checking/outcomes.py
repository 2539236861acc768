"""The ways in which a check does not pass."""


class CheckFailed(AssertionError):
    """A component breaks its contract."""


class NotApplicable(Exception):
    """A component declares that it has not got the property, or it has no meaning here."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise CheckFailed(otherwise)
