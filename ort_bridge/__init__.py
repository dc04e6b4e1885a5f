"""The contract between ort-core and its execution providers, and the SDK to write one."""
