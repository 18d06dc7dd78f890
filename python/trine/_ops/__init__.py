"""The kernels as functions on arrays of any framework."""
