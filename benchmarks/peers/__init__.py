"""tensorferry beside Triton and mosec. `make bench-peers` installs them and runs this."""
