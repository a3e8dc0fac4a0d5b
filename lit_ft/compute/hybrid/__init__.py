"""The convolutions and recurrent layers of hybrid models, run on a prefix tree."""
