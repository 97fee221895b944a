"""Studies of how far CIGE can be trusted, for any tokenizer.

Each has `measure`, which gives its results as plain data, and `table`, which presents them. The
paper's four also have `draw`.
"""
