"""Graph rewrites. A pass carries decisions out and never makes one."""
