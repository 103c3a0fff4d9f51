"""Process-level services: Numba, threads, devices, collectives, signals and progress."""
