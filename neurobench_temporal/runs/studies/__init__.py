"""Many runs at once: grids, searches, reproductions and timings."""
