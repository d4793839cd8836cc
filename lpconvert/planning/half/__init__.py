"""Deciding which nodes run in fp16 or bf16. `planner` holds the order of the sweeps."""
