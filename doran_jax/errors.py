"""The one exception that means "fix your input" rather than "report a bug"."""


class UserError(Exception):
    """A bad setting, file or model. The command line prints the message alone, without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
