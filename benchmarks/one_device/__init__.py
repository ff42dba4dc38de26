"""Whole steps on one device: Stretto beside transformers and torchtitan."""
