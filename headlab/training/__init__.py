"""What train.py is made of.

Before a run: settings.py and hardware.py make a job.py, and start.py finds its first weights.
During it: batches.py feeds module.py, which steps optimizer.py along schedule.py.
Around it: callbacks.py, loggers.py, record.py and tracking.py time, save and report.
Only when needed: resume.py, finetune.py, distributed.py and gpus.py.
"""
