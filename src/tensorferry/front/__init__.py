"""What callers speak, each protocol read into a `Call`. Imports no torch."""
