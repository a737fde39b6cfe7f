"""Finding the clusters of reductions in a whole program, and binding each as one row program."""
