"""Turns a command of timm's train.py into a recipe."""
