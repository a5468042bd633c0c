"""The benchmark. Run `python -m rapt.bench --help`."""
