"""Products by block-quantized weights, which are unpacked in registers and nowhere else."""
