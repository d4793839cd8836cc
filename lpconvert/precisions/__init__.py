"""For each precision: its rules, planner, fallbacks and lowering."""
