"""An environment with a tool. docs/guides/environments.md shows how to run it.

The model writes `<calc>12 * 34</calc>` and is told the value. Its text is parsed as arithmetic,
and never run.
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
    """Each conversation has one of its own."""

    def __init__(self, prompt: str, answer: str, max_calls: int = 3) -> None:
        self.answer, self.calls_left = Fraction(answer.replace(",", "")), max_calls

    def step(self, reply: str) -> Observation | End:
        reply = reply.rpartition("</think>")[2]
        if "<think>" in reply:  # The reasoning was cut off.
            return End(0.0)
        if call := re.search(r"<calc>(.*?)</calc>", reply, re.DOTALL):
            self.calls_left -= 1
            return Observation(calculate(call[1])) if self.calls_left >= 0 else End(0.0)
        numbers = re.findall(r"-?\d+(?:\.\d+)?", reply.replace(",", ""))
        return End(float(bool(numbers) and Fraction(numbers[-1]) == self.answer))


def calculate(expression: str) -> str:
    if len(expression) > LONGEST_EXPRESSION:
        return "Error: that is too long."
    try:
        value = evaluate(ast.parse(expression.strip(), mode="eval").body)
        return str(value if value.denominator == 1 else float(value))
    except (SyntaxError, ValueError, ArithmeticError):
        return "Error: use numbers, + - * / and brackets, and do not divide by zero."


def evaluate(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(ast.USub(), operand):
            return -evaluate(operand)
        case ast.BinOp(left, symbol, right) if type(symbol) in OPERATORS:
            return OPERATORS[type(symbol)](evaluate(left), evaluate(right))
    raise ValueError("not arithmetic")
