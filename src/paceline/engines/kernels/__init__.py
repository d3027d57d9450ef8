"""The fused engine's arithmetic: an MLP and an LSTM in Numba, compiled for this processor."""
