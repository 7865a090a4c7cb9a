"""The version of Salt that Brine follows, as in the `saltversion` grain."""

__version_info__ = (3008, 4)
__version__ = "3008.4"
