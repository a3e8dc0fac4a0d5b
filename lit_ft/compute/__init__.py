"""How a batch is computed: in passes, as a prefix tree, with a chunked head."""
