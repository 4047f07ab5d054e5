"""Run files and the report. Nothing here needs torch, so it works on any machine."""
