"""What `plan` is made of. Its interface is the command line and its JSON.

sources.py makes a Shape (shape.py) of a checkpoint or of flags, and configs.py of a config.json.
planner.py sizes it. budget.py lists the layouts that fit a budget, and the study for them.
duration.py times that study.
"""
