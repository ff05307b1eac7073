"""Other systems' network bodies. They come from strangers, so every reader is bounded."""
