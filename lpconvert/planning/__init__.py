"""Planners choose a precision for each node and never touch the graph."""
