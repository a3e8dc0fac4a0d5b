"""Files, folders and Hub data sets to rows."""
