"""This tool gives the model a calculator. docs/guides/tools.md shows how to run it.

The model's text is parsed as arithmetic, and is never executed.
"""

import ast
import operator
from fractions import Fraction

OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
LONGEST_EXPRESSION = 200


def calculate(expression: str) -> str:
    """Return the value of an arithmetic expression.

    Args:
        expression: Numbers, + - * / and brackets.
    """
    if len(expression) > LONGEST_EXPRESSION:
        return "Error: that is too long."
    try:
        value = evaluate(ast.parse(expression.strip(), mode="eval").body)
        return str(value if value.denominator == 1 else float(value))
    except (SyntaxError, ValueError, ArithmeticError):
        return "Error: use numbers, + - * / and brackets, and do not divide by zero."


def evaluate(node: ast.expr) -> Fraction:
    """Compute a syntax tree exactly. Raise ValueError if it holds anything but arithmetic."""
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(ast.USub(), operand):
            return -evaluate(operand)
        case ast.BinOp(left, symbol, right) if type(symbol) in OPERATORS:
            return OPERATORS[type(symbol)](evaluate(left), evaluate(right))
    raise ValueError("not arithmetic")
