"""Reading the user's data, from files, folders and Hub data sets, as rows."""
