"""Other systems' network formats. The input is untrusted, so every reader has limits."""
