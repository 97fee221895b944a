"""The CIGE paper's studies, for any tokenizer. Each has `measure`, `table` and `draw`."""
