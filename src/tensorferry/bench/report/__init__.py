"""What bench found, as text, JSON and a picture."""
