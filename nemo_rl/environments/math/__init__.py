"""The math rewards find the answer in a reply, and compare it with the expected one.

`extraction` finds the answer's text, `notation` normalizes it, `units` splits off its unit,
`parsing` turns it into SymPy, and `equivalence` compares the values. Throughout, `gold` is the
expected answer and `guess` is the reply's. `kind` says whether the expected answer is one value, a
list of values, or words.
"""
