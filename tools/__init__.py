"""Everything behind `python run.py`: install, run the lessons, render and serve the book, test.

It belongs to the checkout, and is not in the wheel. `python -m tools --help` lists the commands
of `run.py`, and three more for whoever writes or publishes lessons.
"""
