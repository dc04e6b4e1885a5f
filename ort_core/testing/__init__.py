"""Tools for testing providers and models."""
