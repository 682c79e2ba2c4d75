"""The errors that hotlap raises on purpose."""


class HotlapError(Exception):
    """Base of every error that hotlap raises on purpose. Its message names the cause and the mend."""
