"""The files that describe a run in its folder, and the report, summary and model card that are made from them."""
