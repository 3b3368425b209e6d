"""The error that reaches the user as one line."""


class WatchdogError(Exception):
    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(f"{problem}. {remedy}" if remedy else problem)
