"""The host's side of the bridge. It serves ort_core; providers have no use for it."""
