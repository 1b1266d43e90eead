//! The Slurm plugin.
