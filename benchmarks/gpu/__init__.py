"""The GPU check. __main__.py runs the sections of checks.py and speeds.py, through section.py."""
