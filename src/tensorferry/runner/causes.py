"""An exception as the text that a caller gets."""

from tensorferry.errors import Error


def summary(cause: BaseException) -> str:
    """The cause in one piece of text, with no traceback."""
    try:
        text = str(cause).strip().encode(errors="backslashreplace").decode()
    except Exception:
        text = "(its text cannot be shown)"
    if isinstance(cause, Error):
        return text
    if "Traceback of TorchScript" in text:  # the real cause follows the last marked source line
        lines = text.rpartition("<--- HERE")[2].splitlines()
        start = next((i for i, line in enumerate(lines) if line[:1].isalpha()), 0)
        return "\n".join(lines[start:])
    return f"{type(cause).__name__}: {text}" if text else type(cause).__name__
