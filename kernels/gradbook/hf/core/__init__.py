"""What every part of the patch is built on. It imports nothing else of `gradbook.hf`."""
