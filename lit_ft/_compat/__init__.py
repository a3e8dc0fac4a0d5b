"""Every use of another library's private names, one file for each library. `tests/_compat` fails when one moves."""
