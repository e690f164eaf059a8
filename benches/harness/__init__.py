"""The suites of `python -m benches` and their tables. `firesteel.bench` does the measuring."""
