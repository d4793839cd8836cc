"""Measuring a converted model against its reference."""
