"""Values to bytes and back, as docs/wire-format.md specifies. Knows no transport."""
