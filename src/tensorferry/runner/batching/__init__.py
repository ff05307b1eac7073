"""Several requests in one forward pass, where that is shown to change no answer."""
