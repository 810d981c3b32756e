"""Studies and `compare`. Their interface is the command line and its JSON.

study.py trains a study as plan.py says. Comparing goes runs.py → groups.py → comparison.py, which
uses statistics.py, trends.py and fairness.py → measure.py → decision.py → tables.py, charts.py and
report.py.
"""
