"""Policies for the C runtime, `include/paceline.h`."""
