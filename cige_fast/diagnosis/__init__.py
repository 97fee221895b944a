"""Tests that the kernels give the right answers on the machine at hand."""
