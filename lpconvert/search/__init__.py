"""The search for the cheapest plan that meets a budget. It knows no precision."""
