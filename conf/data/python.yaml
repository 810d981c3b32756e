# The standard library of the Python that is running: no download.
name: python
