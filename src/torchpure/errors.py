"""The errors that users see."""


class CaptureError(RuntimeError):
    """The program cannot be captured exactly. The message names the user's line, the cause and a remedy."""


class GuardError(RuntimeError):
    """These arguments differ from the captured ones. Nothing has been written."""
