"""This folder goes on Python's path; see `ort_core.compat`."""
