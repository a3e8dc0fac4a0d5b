"""The files of a run's folder, and the report that is made of them."""
