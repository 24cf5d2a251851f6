"""``make gpu-check``: tests and measures the CUDA backend, and loses nothing if it is killed."""
