"""What the plugin does inside a worker."""
