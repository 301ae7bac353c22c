"""Logs, Prometheus metrics, and the HTTP server for metrics and probes."""
