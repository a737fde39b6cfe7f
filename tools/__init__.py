"""For contributors: the PTX emulator, the run on a GPU, the kernel diff and the API page."""
