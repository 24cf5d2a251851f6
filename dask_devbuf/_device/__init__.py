"""One device: its queues, its pools and the buffers in them."""
