"""The error that the command line reports in one line, without a traceback."""


class UserError(Exception):
    """Something that the person running a command can fix. The message names the cause."""
