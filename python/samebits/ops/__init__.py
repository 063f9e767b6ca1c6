"""The wrappers of the compiled ops: one module for each family. The package exports their public names."""
