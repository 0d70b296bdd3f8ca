"""What `run.py` does before anything is installed.

These modules use only the standard library.
"""
