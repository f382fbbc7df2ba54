"""What can be computed, as values: the only place where stages are composed."""
