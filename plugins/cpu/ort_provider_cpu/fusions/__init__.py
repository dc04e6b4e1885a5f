"""Rewrites of a partition before lowering. Every module here is imported; see `plan.fusion`."""
