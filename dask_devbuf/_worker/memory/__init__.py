"""Shares device memory among tasks, and spills results when there is too little."""
