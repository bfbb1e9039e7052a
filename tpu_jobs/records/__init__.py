"""What a job and whoever watches it leave for each other in the run's folder. Imports no JAX."""
