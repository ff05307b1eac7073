"""What the front tells about its calls: the log, the metrics and the traces."""
