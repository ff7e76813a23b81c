"""Tune the user's own training code: a function, a script, a LightningModule or a Hugging Face Trainer.

`calls` has what that code calls, `runner` runs it once, and `settings` is the plain data that passes between them.
"""
