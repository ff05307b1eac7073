"""Ray Serve as a host. Ray's proxy -> `frontend` -> a model's `replica`."""
