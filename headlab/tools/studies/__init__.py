"""What `compare` is made of. Its interface is the command line and its JSON.

runs.py → groups.py → comparison.py, which fills rows.py through statistics.py, trends.py and
fairness.py → measure.py → decision.py → tables.py, report.py.
"""

__all__: list[str] = []
