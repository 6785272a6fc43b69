"""This environment gives the model a calculator. docs/guides/environments.md shows how to run it.

The model writes `<calc>12 * 34</calc>` and is told the value. Its text is parsed as arithmetic,
and is never executed.
"""

import ast
import operator
import re
from fractions import Fraction

from nemo_rl.environments import End, Observation

OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
LONGEST_EXPRESSION = 200


class Calculator:
    """A calculator runs one conversation: it answers tool calls, then grades the final number."""

    def __init__(self, prompt: str, answer: str, max_calls: int = 3) -> None:
        self.answer = Fraction(answer.replace(",", ""))
        self.calls_left = max_calls

    def step(self, reply: str) -> Observation | End:
        """Answer the reply's tool call. If it has none, end with 1 if its last number is right."""
        reply = reply.rpartition("</think>")[2]
        if "<think>" in reply:  # The reasoning was cut off.
            return End(0.0)
        if call := re.search(r"<calc>(.*?)</calc>", reply, re.DOTALL):
            self.calls_left -= 1
            if self.calls_left < 0:
                return End(0.0)
            return Observation(calculate(call[1]))
        numbers = re.findall(r"-?\d+(?:\.\d+)?", reply.replace(",", ""))
        is_right = bool(numbers) and Fraction(numbers[-1]) == self.answer
        return End(1.0 if is_right else 0.0)


def calculate(expression: str) -> str:
    """Return the value of `expression` as text, or an error message for the model to read."""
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
