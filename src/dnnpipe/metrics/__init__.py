"""Accuracy, calibration and confusion statistics, in NumPy alone."""
