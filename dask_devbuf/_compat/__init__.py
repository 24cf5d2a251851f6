"""Every patch and every private name of another library."""
