"""The error that reaches the user as one line."""


class WatchdogError(Exception):
    """A problem that the user can act on, with what to do about it if that is known."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        message = problem
        if remedy:
            message = f"{problem}. {remedy}"
        super().__init__(message)
