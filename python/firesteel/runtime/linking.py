"""Writes a linked call as the actions of one program, whose constants are its blocks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from .actions import Action, Argument, Drop, Invoke, Results
from .expressions import Variable
from .linked import Fixed, Given, LinkedCall, Made, Operand, Sizes, SizeSource, Use
from .program import RoutineName


class Linker(ABC):
    """Orders the uses and frees their values. A subclass knows where blocks and inputs are."""

    def __init__(self, call: LinkedCall) -> None:
        self.call = call
        self.actions: list[Action] = []
        self.constants: dict[str, object] = {}

    @abstractmethod
    def _measure(self, name: str, source: SizeSource) -> None:
        """Gives a symbol its value."""

    @abstractmethod
    def _outside(self, operand: Given | Fixed) -> Argument:
        """Spells something that was there before the call."""

    @abstractmethod
    def _use(self, number: int, use: Use, dead: tuple[str, ...]) -> None:
        """Calls a use's block, which is the last to read the variables in `dead`."""

    def write_uses(self) -> None:
        for name, source in self.call.symbols.items():
            self._measure(name, source)
        for number, (read, unread) in enumerate(_last_needs(self.call)):
            use = self.call.uses[number]
            self._use(number, use, tuple(map(name_of, read)))
            self._drop(tuple(map(name_of, unread)))
            # Readers were compiled for eager's strides, which a view of a result may lack.
            for made, strides in use.strides:
                self._restride(name_of(made), strides)

    def enter(
        self, block: Variable, args: list[Argument], results: Results, dead: tuple[str, ...]
    ) -> None:
        """Calls a program. The runner lets it free what is dropped right after it."""
        self.actions.append(Invoke(block, (args,), {}, results))
        self._drop(dead)

    def _restride(self, name: str, strides: Sizes | None) -> None:
        function = self.named("with_strides", RoutineName("with_strides"))
        self.invoke(function, name, Variable(name), self.operand(strides or Sizes(())))

    def operand(self, operand: Operand) -> Argument:
        match operand:
            case Given() | Fixed():
                return self._outside(operand)
            case Made():
                return Variable(name_of(operand))
            case Sizes(items):
                return tuple(map(self.operand, items))
        return operand

    def named(self, name: str, constant: object) -> Variable:
        self.constants[name] = constant
        return Variable(name)

    def invoke(self, function: Variable, results: Results, *args: Argument) -> None:
        self.actions.append(Invoke(function, args, {}, results))

    def _drop(self, names: tuple[str, ...]) -> None:
        if names:
            self.actions.append(Drop(names))


def name_of(value: Made) -> str:
    return f"value{value.number}"


def _last_needs(call: LinkedCall) -> Sequence[tuple[list[Made], list[Made]]]:
    """For each use: the values that it is the last to read, and its results that nothing reads."""
    needed = {x for x in call.results if type(x) is Made}
    found = []
    for use in reversed(call.uses):
        unread = [x for x in use.outputs if x not in needed]
        read = [*dict.fromkeys(x for x in use.inputs if type(x) is Made and x not in needed)]
        needed.update(read)
        found.append((read, unread))
    return found[::-1]
