"""The content types of HTTP bodies."""

BINARY = "application/octet-stream"
JSON = "application/json"
