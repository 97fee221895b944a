"""CIGE in other libraries' calling conventions: `trainers` and `torchmetrics`."""
