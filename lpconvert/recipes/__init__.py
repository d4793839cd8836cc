"""A recipe gathers what one precision needs to know, plans, and lowers any Plan it is given."""
