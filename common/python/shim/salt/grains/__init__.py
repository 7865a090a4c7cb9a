"""Brine's own grains."""
