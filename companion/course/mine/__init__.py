"""The reader's own work: `my_llama.py`, and a record of the exercises that they have passed."""
