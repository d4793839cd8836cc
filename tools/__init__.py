"""Scripts that derive the files under configs/."""
