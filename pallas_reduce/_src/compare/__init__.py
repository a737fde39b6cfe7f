"""Running a step with kernels and without, to see whether it is right and whether it gains."""
