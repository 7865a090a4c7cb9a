"""Libraries that older versions of Salt included."""
