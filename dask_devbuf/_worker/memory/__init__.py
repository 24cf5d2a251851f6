"""Who gets device memory, and where results wait when there is too little."""
