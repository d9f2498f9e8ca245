"""One file for each thing that train.py does instead of training. run/commands.py chooses among them."""
