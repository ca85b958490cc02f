"""The pieces from which each format reads its calls, and all the tolerance for a model's slips.

Start at `values`, the one reader of values. `markup` finds misspelt tags, `tags` reads arguments
that stand between tags, and `site` hands a call to the message.
"""
