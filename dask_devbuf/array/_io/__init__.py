"""`asarray` and `to_host`: arrays, files and frames to the device and back."""
