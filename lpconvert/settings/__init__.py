"""Options, and the files that set them."""
