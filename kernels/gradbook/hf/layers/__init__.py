"""An override for each kind of layer. `table.py` lists them."""
