"""The `test` module of a `vm`. As in Brine without a driver, it asks no device."""


def ping() -> bool:
    return True
