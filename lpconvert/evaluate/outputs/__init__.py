"""Kinds of output that are not compared whole and element by element."""
