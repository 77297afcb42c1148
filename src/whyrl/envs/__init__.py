"""Environment creation, metadata, reseeding, snapshots and the PettingZoo adapter."""
