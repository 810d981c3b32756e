"""What `compare` is made of. Its interface is the command line and its JSON.

runs.py → groups.py → statistics.py → comparison.py → measure.py → tables.py, report.py.
"""

__all__: list[str] = []
