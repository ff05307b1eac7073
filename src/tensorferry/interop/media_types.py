"""The content types of HTTP bodies."""

BINARY = "application/octet-stream"
CSV = "text/csv"
JSON = "application/json"
MULTIPART = "multipart/form-data"
URL_ENCODED = "application/x-www-form-urlencoded"


def media_type_of(content_type: str) -> str:
    """A Content-Type header without its parameters, such as the charset."""
    return content_type.partition(";")[0].strip()
