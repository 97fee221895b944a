"""Presenting results: intervals, tables, figures, and the guard on output files."""
