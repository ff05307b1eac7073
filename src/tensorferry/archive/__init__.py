"""`pack` turns a model into a .mar archive, and `load` runs one in this process."""
