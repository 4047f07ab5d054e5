"""Measurements of the report, each a command. docs/report.md has their figures."""
