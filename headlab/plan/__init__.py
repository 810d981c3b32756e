"""What `plan` is made of. Its interface is the command line and its JSON.

fields.py → configs.py, families.py → shape.py → planner.py.
"""

__all__: list[str] = []
