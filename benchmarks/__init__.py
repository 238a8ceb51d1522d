"""Speed and memory, measured side by side with the peers. Run each as `python -m benchmarks.NAME`."""
