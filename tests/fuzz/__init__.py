"""Fuzzes the parsers with atheris: `make fuzz`. A finding is saved under build/fuzz/."""
