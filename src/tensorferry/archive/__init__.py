"""Model to .mar."""
