"""The private names of `datasets`, which is not imported here."""


def fingerprint(value: object) -> str | None:
    """Return the hash of a `datasets.Dataset`'s rows and transforms, or None for any other object."""
    return getattr(value, "_fingerprint", None)
