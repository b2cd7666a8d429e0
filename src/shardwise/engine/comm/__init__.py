"""The data movement of all-gathers and reduce-scatters."""
