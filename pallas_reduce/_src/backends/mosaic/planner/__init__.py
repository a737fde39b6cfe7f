"""From a problem to the layout of a GPU kernel. Nothing here touches MLIR."""
