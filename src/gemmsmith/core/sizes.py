"""Sizes that are known only when a plan runs: integer polynomials in named variables.

A `Size` stands in for an int. Comparing one asks the active `scope.Scope`, which answers for the call at hand
and records the answer as a guard. So code written for ints plans for a whole class of sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, Protocol

# An int or a `Size`. Code that only does arithmetic on sizes may say `int` too.
Int = Any


class Operation(NamedTuple):
    """What a polynomial cannot express. It counts as one more variable."""

    name: Literal["//", "min", "max"]
    left: Int
    right: Int

    def __eq__(self, other: object) -> bool:
        """By formula, without asking the scope."""
        return (
            isinstance(other, Operation)
            and self.name == other.name
            and _terms_of(self.left) == _terms_of(other.left)
            and _terms_of(self.right) == _terms_of(other.right)
        )

    def __hash__(self) -> int:
        return tuple.__hash__(self)


Atom = Hashable  # an `Operation`, or a variable's name
Terms = dict[tuple[Atom, ...], int]  # the coefficient of each product of atoms


class Judge(Protocol):
    def is_zero(self, size: Size) -> bool: ...
    def is_negative(self, size: Size) -> bool: ...
    def sample(self, size: Int) -> int: ...


judge: ContextVar[Judge | None] = ContextVar("judge", default=None)


class Size:
    """Arithmetic gives a plain int where the variables cancel. Outside a scope, == compares the formulas."""

    __slots__ = ("_hash", "_variables", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash: int | None = None
        self._variables: frozenset[Atom] | None = None

    def __add__(self, other: Int) -> Int:
        return self._plus(other, 1)

    def __sub__(self, other: Int) -> Int:
        return self._plus(other, -1)

    def __rsub__(self, other: Int) -> Int:
        return -self + other

    def __neg__(self) -> Int:
        return self * -1

    def _plus(self, other: Int, sign: int) -> Int:
        terms = self.terms.copy()
        for product, factor in _terms_of(other).items():
            terms[product] = terms.get(product, 0) + sign * factor
        return _simplified(terms)

    def __mul__(self, other: Int) -> Int:
        terms: Terms = {}
        for second, right in _terms_of(other).items():
            for first, left in self.terms.items():
                product = tuple(sorted(first + second, key=hash)) if first and second else first or second
                terms[product] = terms.get(product, 0) + left * right
        return _simplified(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, divisor: Int) -> Int:
        return _quotient(self, divisor)

    def __rfloordiv__(self, dividend: int) -> Int:
        return _quotient(dividend, self)

    def __mod__(self, divisor: Int) -> Int:
        return self - self // divisor * divisor

    def __rmod__(self, dividend: int) -> Int:
        return dividend - dividend // self * self

    def __abs__(self) -> Int:
        return -self if self < 0 else self

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if not isinstance(other, Size | int):
            return False
        difference, scope = self - other, judge.get()
        if not isinstance(difference, Size):
            return bool(difference == 0)
        return scope is not None and scope.is_zero(difference)

    def __lt__(self, other: Int) -> bool:
        difference = self - other
        return _scope().is_negative(difference) if isinstance(difference, Size) else bool(difference < 0)

    def __le__(self, other: Int) -> bool:
        return self.__lt__(other + 1)

    def __gt__(self, other: Int) -> bool:
        return not self <= other

    def __ge__(self, other: Int) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """The size in the call at hand. The plan then serves that size alone."""
        value = _scope().sample(self)
        if self != value:
            raise AssertionError("a size differs from its own sample")
        return value

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __repr__(self) -> str:
        """In a scope, the size in the call at hand, so that error messages show what the caller gave."""
        scope = judge.get()
        if scope is not None:
            return str(scope.sample(self))
        products = (
            "·".join([*([str(factor)] if factor != 1 or not product else []), *sorted(map(_name, product))])
            for product, factor in self.terms.items()
        )
        return " + ".join(sorted(products, reverse=True))


def variable(name: Atom) -> Size:
    return Size({(name,): 1})


def same(left: Int, right: Int) -> bool:
    """Whether they are one formula. Unlike ==, it asks no scope and leaves no guard."""
    if type(left) is Size:
        return type(right) is Size and left.terms == right.terms
    return type(right) is not Size and bool(left == right)


def smallest(left: Int, right: Int) -> Int:
    """`min`, worked out at each call rather than decided now."""
    difference = left - right
    if isinstance(difference, Size):
        return variable(Operation("min", left, right))
    return left if difference < 0 else right


def largest(left: Int, right: Int) -> Int:
    """`max`, likewise."""
    difference = left - right
    if isinstance(difference, Size):
        return variable(Operation("max", left, right))
    return left if difference > 0 else right


def ceil_div(value: int, divisor: int) -> int:
    """For a positive divisor."""
    return (value + divisor - 1) // divisor


def round_up(value: int, unit: int) -> int:
    return (value + unit - 1) // unit * unit


def reciprocal(divisor: int) -> int:
    """To divide by multiplying: for an int32 x, the high 64 bits of this times 4x are x // divisor."""
    return ceil_div(1 << 62, max(divisor, 1))


_OPERATIONS: dict[str, Callable[[Int, Int], Int]] = {
    "//": lambda left, right: left // right,
    "min": smallest,
    "max": largest,
}


def substitute(size: Int, value_of: Callable[[Any], Int]) -> Int:
    """`size` with each variable replaced by an int or by another size."""
    if not isinstance(size, Size):
        return size
    total = 0
    for product, term in size.terms.items():
        for atom in product:
            if isinstance(atom, Operation):
                term *= _OPERATIONS[atom.name](*(substitute(side, value_of) for side in atom[1:]))
            else:
                term *= value_of(atom)
        total += term
    return total


def variables_of(size: Int) -> frozenset[Atom]:
    if not isinstance(size, Size):
        return frozenset()
    if size._variables is None:
        found: set[Atom] = set()
        for product in size.terms:
            for atom in product:
                found |= (
                    variables_of(atom.left) | variables_of(atom.right) if type(atom) is Operation else {atom}
                )
        size._variables = frozenset(found)
    return size._variables


def _terms_of(size: Int) -> Terms:
    return size.terms if type(size) is Size else {(): size.__index__()}


def _simplified(terms: Terms) -> Int:
    if 0 in terms.values():
        terms = {product: factor for product, factor in terms.items() if factor}
    return Size(terms) if len(terms) > (() in terms) else terms.get((), 0)


def exact_quotient(dividend: Int, divisor: Int) -> Int | None:
    """None unless one formula divides the other, as when a reshape infers an axis. It asks no scope."""
    if type(divisor) is not Size and (not divisor or type(dividend) is not Size):
        return dividend // divisor if divisor and not dividend % divisor else None
    atoms, factor = _leading_term(divisor)
    quotient = 0
    while not same(dividend, 0):  # long division
        product, coefficient = _leading_term(dividend)
        if coefficient % factor or any(product.count(atom) < atoms.count(atom) for atom in atoms):
            return None
        rest = list(product)
        for atom in atoms:
            rest.remove(atom)
        term = _simplified({tuple(rest): coefficient // factor})
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def _leading_term(size: Int) -> tuple[tuple[Atom, ...], int]:
    return max(_terms_of(size).items(), key=lambda term: (len(term[0]), *map(hash, term[0])))


def _quotient(dividend: Int, divisor: Int) -> Int:
    if same(divisor, 0):
        raise ZeroDivisionError("a size is divided by zero")
    if (exact := exact_quotient(dividend, divisor)) is not None:
        return exact
    if type(divisor) is Size or divisor < 0:
        return variable(Operation("//", dividend, divisor))
    # One formula for sizes that convolutions and exporters reach by different steps.
    whole, rest = divmod(dividend.terms.get((), 0), divisor)
    varying = dividend - dividend.terms.get((), 0)
    (inner, *others), factor = _leading_term(varying)
    if type(inner) is Operation and inner.name == "//" and type(inner.right) is int:
        together = inner.right * divisor
        if (len(varying.terms), factor, others) == (1, 1, []) and 0 < together < 1 << 30:
            return (inner.left + rest * inner.right) // together + whole
    return variable(Operation("//", varying + rest, divisor)) + whole


def _scope() -> Judge:
    scope = judge.get()
    if scope is None:
        raise TypeError("this size is known only when a plan runs, so it has no value outside a scope")
    return scope


def _name(atom: Atom) -> str:
    if isinstance(atom, Operation):
        return f"(({atom.left}) // ({atom.right}))" if atom.name == "//" else f"{atom.name}{atom[1:]}"
    return str(atom)
