"""Runs a file tree's own Python for Brine, which starts it and sends it requests."""
