"""The errors that hotlap raises on purpose."""


class HotlapError(Exception):
    """Base of every error that hotlap raises on purpose. Its message names the cause and the mend."""


class Unsupported(HotlapError):
    """A backend or a fast path cannot serve this model or call. The message, which says why, goes into the report."""


def describe(error: BaseException) -> str:
    """One line about an error, for a report or the command line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if isinstance(error, HotlapError):
        return " ".join(lines)
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
