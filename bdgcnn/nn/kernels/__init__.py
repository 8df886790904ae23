"""Compiled CPU kernels. They take raw pointers and check nothing: their callers check shapes."""
