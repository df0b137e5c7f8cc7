"""One training command: ask the planner, launch, record, and go on until there is a verdict."""
