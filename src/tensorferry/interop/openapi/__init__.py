"""Models as OpenAPI 3.1 describes them. Works on plain signatures, and imports no torch."""
