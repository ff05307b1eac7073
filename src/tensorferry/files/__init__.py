"""Files on disk, for pack and the command line."""
