"""The ops. Each module holds one op's checks, its choice of back end and its PyTorch reference."""
