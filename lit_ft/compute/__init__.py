"""The computation of a batch: split into passes, packed as a prefix tree, and scored by a chunked head."""
