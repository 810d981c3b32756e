"""From a command line to running jobs.

One run: command.py and overrides.py → plan.py → run.py, as main.py shows.
A sweep adds multirun.py, with grid.py, sweep.py and workers.py.
Several devices add ranks.py.
"""
