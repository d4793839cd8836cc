"""Facts about a model that planners and passes share. Nothing here edits a graph."""
