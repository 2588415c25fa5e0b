"""A timeline with an event for every statement, where the usual one has one for a whole synchronous loop."""

from unittest import mock

import plait
from plait.loops.ir import Nested
from plait.sim import interpreter


def simulate_in_detail(kernel, *arguments):
    summary = interpreter._Machine.summary

    def of_leaves(self, statement):
        whole, name, line = summary(self, statement)
        return whole and not isinstance(statement, Nested), name, line

    with mock.patch.object(interpreter._Machine, "summary", of_leaves):
        return plait.simulate(kernel, *arguments)
