//! What Slurm's variables say of an allocation and a step.
