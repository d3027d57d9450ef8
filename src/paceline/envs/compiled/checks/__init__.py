"""The checks that Python and NumPy make and Numba leaves out, as code that is added to the user's."""
