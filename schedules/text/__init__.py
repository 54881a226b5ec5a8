"""Kernels on strings, as hand-written loops."""
