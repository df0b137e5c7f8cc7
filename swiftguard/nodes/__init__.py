"""How the supervisors of one job on several nodes hear of each other."""
