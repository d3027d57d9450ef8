"""Process-level utilities: compiling, importing the user's code, cores, threads and streams."""
