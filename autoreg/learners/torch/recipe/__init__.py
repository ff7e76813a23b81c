"""`result.recipe()` for a network: a plain PyTorch script that trains the scored model again."""
