"""The checks that Python and NumPy make and Numba leaves out, compiled into the user's code."""
