"""What may run on 8-bit integers, and where that pays."""
