"""Products and attention in 16-bit floats, for GPUs that copy to shared memory asynchronously."""
