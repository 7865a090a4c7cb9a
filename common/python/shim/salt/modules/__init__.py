"""Brine's own execution functions, under the names of Salt's files."""

from salt._builtins import serve

serve(__name__)
