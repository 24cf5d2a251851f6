"""Clusters that come with the plugin."""
