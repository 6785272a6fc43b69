"""These are the rewards that `env.NAME.rewards` can name with a bare `path`, such as `judge`.

Each is a class, which a scorer's process builds once from the term's `kwargs`. A mistake in those
is therefore found before any model loads. docs/reference/built-in-rewards.md gives their rules.
"""
