"""The servers that are our own."""
