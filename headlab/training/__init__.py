"""What train.py is made of.

Before a run: launch.py → compose.py → job.py, with settings.py, shape.py and hardware.py.
During it: module.py, optimizer.py and batches.py; callbacks.py, loggers.py and record.py watch.
"""
