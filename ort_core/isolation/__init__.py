"""Runs a provider in a child process, so that its crash or hang is an error and no more."""
