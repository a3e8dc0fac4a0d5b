"""Convolution and recurrent layers on a prefix tree."""
