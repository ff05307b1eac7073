"""Other people's files. A format is told by its content, never by its name."""
