"""This package has small tools that know nothing of runs or faults."""
