"""These helpers read the traces of `logger.profile_steps`."""

import gzip
import json


def read_trace(file):
    return json.loads(gzip.decompress(file.read_bytes()))


def spans_inside(trace, phase, category="user_annotation"):
    """Return the names of the events of `category` that begin in the one span `phase`, in order."""
    events = [event for event in trace["traceEvents"] if event["ph"] == "X"]
    (outer,) = (
        event for event in events if (event["name"], event["cat"]) == (phase, "user_annotation")
    )
    return [
        event["name"]
        for event in sorted(events, key=lambda event: event["ts"])
        if event["cat"] == category and outer["ts"] < event["ts"] < outer["ts"] + outer["dur"]
    ]
