"""Exact fp32 rewrites that replace several nodes by fewer."""
