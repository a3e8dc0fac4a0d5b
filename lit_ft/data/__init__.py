"""From a file to a batch: read, format, encode, plan, collate."""
