"""The live view behind `top`."""
