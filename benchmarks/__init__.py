"""Stock against ours, in one run. Run each as `python -m benchmarks.NAME`."""
