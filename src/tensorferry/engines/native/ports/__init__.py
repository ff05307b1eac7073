"""What the front listens on: each protocol, from its bytes to a call and back."""
