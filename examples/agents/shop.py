"""This is the task that both agents work on: to tell a customer where an order is."""

import re
import zlib

INSTRUCTIONS = "You work for a shop."
CITIES = ("Paris", "London", "Berlin", "Madrid", "Rome", "Vienna", "Dublin", "Oslo")


def locate(order: int) -> str:
    """Find an order."""
    return CITIES[zlib.crc32(str(order).encode()) % len(CITIES)]


def grade(reply: str, city: str) -> float:
    """Return 1 if the reply names the right city and no other. A guess does so once in 8 tries."""
    return float(set(re.findall(r"\w+", reply)) & set(CITIES) == {city})
