"""Running a step under a plan."""
