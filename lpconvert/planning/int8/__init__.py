"""Planning for int8."""
