"""What `plan` is made of. Its interface is the command line and its JSON.

sources.py makes a Shape (shape.py), and planner.py sizes it. configs.py reads the layers of a
config.json through fields.py, families.py counts its other parameters, and verification.py says
how far the result can be trusted. budget.py lists the layouts that fit, and the study for them.
"""

__all__: list[str] = []
