"""The private names of `datasets`, which is not imported here."""


def fingerprint(value: object) -> str | None:
    """Return the hash of a `datasets.Dataset`'s rows and transforms, or None for any other object.

    It identifies a data set without reading its rows, for the cache of encoded data.
    """
    return getattr(value, "_fingerprint", None)
