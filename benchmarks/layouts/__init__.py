"""Whole training steps in every parallel layout: Stretto beside torch's and DeepSpeed's."""
