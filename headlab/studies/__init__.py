"""What `compare` and `plan` are made of. Their interface is the command line and its JSON.

compare: runs.py → groups.py → statistics.py → comparison.py → measure.py → tables.py, report.py.
plan: fields.py → configs.py, families.py → shape.py → planner.py.
"""

__all__: list[str] = []
