"""Turns the predicates of splits that do not divide into trip counts, or hoists them."""

from __future__ import annotations

from dataclasses import replace

from plait.base.sizes import Size, at_most, linear, minimum
from plait.loops.expr import Holds, holds
from plait.loops.ir import Allocate, Block, For, If, Staged, Statement
from plait.loops.substitute import live


def bound_loops(block: Block) -> Block:
    return guarded(*_lift_block(block))


def guarded(block: Block, predicates: list[Size]) -> Block:
    """`block`, run only where no predicate is negative."""
    for predicate in predicates:
        block = live(If(holds(predicate), block)) if block else ()
    return block


def _lift_block(block: Block) -> tuple[Block, list[Size]]:
    """The block without the predicates that cover all of it, and those predicates."""
    lifted = [_lift(statement) for statement in block]
    common = [p for p in lifted[0][1] if all(p in others for _, others in lifted)] if lifted else []
    rest = [guarded(body, [p for p in predicates if p not in common]) for body, predicates in lifted]
    return sum(rest, ()), common


def _lift(statement: Statement) -> tuple[Block, list[Size]]:
    match statement:
        case If(Holds(base=predicate), body, ()):
            body, inner = _lift_block(body)
            return body, [*inner, predicate]
        case Allocate(body=body) | Staged(body=body):
            body, inner = _lift_block(body)
            return (replace(statement, body=body),), inner
        case For(var, stop, body=body):
            body, inner = _lift_block(body)
            outside, inside = [], []
            for predicate in inner:
                match linear(predicate, var):
                    case (0, _):
                        outside.append(predicate)
                    case (slope, rest) if at_most(slope, -1):  # one that may be 0 bounds nothing
                        stop = minimum(stop, rest // -slope + 1)
                    case _:
                        inside.append(predicate)
            return live(replace(statement, stop=stop, body=guarded(body, inside))), outside
    return (statement,), []
