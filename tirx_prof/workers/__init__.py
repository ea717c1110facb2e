"""Worker processes that may crash or hang, on this machine or on a Ray cluster."""
