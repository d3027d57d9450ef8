"""Run-time checks that Python and NumPy make but Numba omits, added to the user's compiled code."""
