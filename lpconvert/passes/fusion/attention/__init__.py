"""Attention, found by following its data, in whichever order an exporter arranged it."""
