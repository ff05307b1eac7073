"""Serving on Ray Serve. These modules import Ray only when it is used, as it is an extra."""
