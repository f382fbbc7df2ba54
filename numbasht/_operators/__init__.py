"""Linear operators on concrete arrays, each with its adjoint: the only place where stages are composed."""
