"""Studies and `compare`. Their interface is the command line and its JSON.

study.py trains what jobs.py adds and plan.py says. Comparing goes runs.py → groups.py, with
names.py → comparison.py, which uses statistics.py, recall.py, scorecard.py, trends.py and
fairness.py → measure.py → decision.py, with longer.py → tables.py, charts.py and report.py.
"""
