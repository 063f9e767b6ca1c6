"""What publish.py makes of the results files. Nothing here imports torch."""
