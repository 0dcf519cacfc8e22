"""The `miniai` command: image classifiers trained from TOML configs, through the ordinary Learner and callbacks.

Nothing is imported here, and `cli` and `config` do without torch, so that help and config errors come at once.
"""
