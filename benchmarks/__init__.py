"""Measurements for the manual. Run each as `python -m benchmarks.NAME` from a clone, on an idle machine."""
