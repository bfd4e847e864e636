"""The training code of each method. `recipes.py` is the registry."""
