"""Applying a trained encoder: features, probes, plots and export."""
