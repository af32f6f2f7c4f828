"""The error that bad input raises."""


class InputError(ValueError):
    """Something the user gave can't be used. The message names the cause and the fix."""
