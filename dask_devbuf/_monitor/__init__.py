"""The report, the metrics and the dashboard."""
