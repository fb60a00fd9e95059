"""`convert`, `revert` and `explain`. Pickled models name `classes.restore`, so it must stay."""
