"""From ROOT files to packed clouds, and from results back to ROOT files. Nothing here needs torch."""
