"""Following one call: its id, its line in the log, and its trace."""
