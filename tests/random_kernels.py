"""Writes random kernels as Python text, so that a failure is its own reproducer.

Every target must give them the same bits. So only small whole numbers are summed, and each program writes
its own part of `y`, apart from adding to `z`.
"""

import math
import random
from dataclasses import dataclass

import numpy as np
from guard_pages import guarded

DTYPES = ["float32", "float32", "float32", "float64", "float16", "int32", "int64", "int8", "uint8"]
EXTENTS = [1, 2, 3, 4, 5, 8, 8, 9, 16, 17, 33]
ARRAYS = {"a": 2, "b": 2, "c": 1, "y": 3, "z": 2}  # and their ranks


@dataclass(frozen=True)
class Value:
    text: str
    shape: tuple
    dtype: str
    small: bool = False  # whole numbers from 0 to 7


class Writer:
    def __init__(self, seed):
        self.r = random.Random(seed)
        self.dtypes = {name: self.r.choice(DTYPES) for name in ARRAYS} | {
            "z": self.r.choice(["float32", "int32"])
        }
        self.extents = self.r.sample(EXTENTS, 3)
        self.lines, self.names, self.depth = [], 0, 1
        self.values, self.scalars, self.scratch = [], ["p", "a.shape[0]", "a.shape[1]", "c.shape[0]"], []
        self.line("p = pl.program_id(0) * pl.num_programs(1) + pl.program_id(1)")
        self.block(self.r.randint(2, 9))
        for value in self.values[-4:]:
            self.store(value, "y", add=True)
        head = '@plait.kernel("(m,n),(k,l),(s)->(g,u,v),(w,x)", grid=lambda g: (g // 2, 2))'
        self.text = "\n".join([head, "def kernel(a, b, c, y, z):", *self.lines])

    def arrays(self):
        """New arguments. Their sizes and layouts are random, and they lie against guard pages."""
        found = []
        for name, rank in ARRAYS.items():
            shape = [self.r.choice([0, 1, 3, 7, 16, 16, 20, 37, 37, 50]) for _ in range(rank)]
            shape[0] = 4 if name == "y" else shape[0]
            steps = [self.r.choice([1, 1, 1, 1, 1, -1, 2]) for _ in shape]
            whole = np.random.default_rng(self.r.getrandbits(32)).integers(0, 8, np.abs(steps) * shape)
            whole = whole.astype(self.dtypes[name], order=self.r.choice("CCF"))
            found.append(whole[tuple(slice(None, None, step) for step in steps)])
        at_end = self.r.random() < 0.5
        return lambda: [guarded(array, at_end) for array in found]

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    def name(self, prefix="v"):
        self.names += 1
        return f"{prefix}{self.names}"

    def bind(self, text, shape, dtype, small=False):
        self.values.append(Value(self.name(), tuple(shape), dtype, small))
        self.line(f"{self.values[-1].text} = {text}")
        return self.values[-1]

    def shape(self, most=2):
        return tuple(self.r.choice(self.extents) for _ in range(self.r.choice([0, 1, 1, most, most, most])))

    def offset(self):
        r, scalar = (
            self.r,
            lambda: self.r.choice(self.scalars[-3:] if self.r.random() < 0.7 else self.scalars),
        )
        return r.choice(
            [
                "0",
                "0",
                str(r.randint(-3, 6)),
                scalar(),
                f"{scalar()} * {r.choice(self.extents)}",
                f"{scalar()} - {scalar()} + {r.randint(-2, 2)}",
                f"({scalar()} - 3) {r.choice(['//', '%'])} {r.choice([2, 3, -2, scalar()])}",
                f"np.minimum({scalar()}, {scalar()})",
                f"pl.load(c, ({scalar()},), ()).astype('int32') - 2",
            ]
        )

    def place(self, shape, buffers):
        """A buffer that can hold the shape, its dtype, and an index."""
        options = [(name, self.dtypes[name], ARRAYS[name] - (name == "y")) for name in buffers]
        options += self.scratch * (buffers != "z")
        name, dtype, rank = self.r.choice([each for each in options if each[2] >= len(shape)])
        return name, dtype, ["p"] * (name == "y"), rank

    def mask(self, shape):
        if self.r.random() < 0.65:
            return ""
        if self.r.random() < 0.5:
            return f", mask={self.bounded(shape)}"
        return f", mask={self.value(shape[self.r.randint(0, len(shape)) :]).text} > {self.r.randint(0, 4)}"

    def bounded(self, shape):
        """A comparison of indices, which the compiler may decide for a whole tile."""
        ramps = [f"pl.arange({n}){'[:, None]' * (len(shape) - 1 - axis)}" for axis, n in enumerate(shape)]

        def side():
            ramp = self.r.choice([*ramps, "0"])
            return f"{self.offset()} {self.r.choice('++-')} {ramp} * {self.r.choice([1, 1, 2])}"

        def test():
            other = self.r.choice([side(), "a.shape[1]", "c.shape[0]"])
            return f"np.{self.r.choice(['less', 'less_equal', 'greater', 'not_equal'])}({side()}, {other})"

        return self.r.choice([test(), test(), f"{test()} & {test()}", f"{test()} | ~{test()}"])

    def load(self, shape):
        name, dtype, own, rank = self.place(shape, "aabbcy")
        fill = self.r.choice(["", "", ", fill=3", f", fill=({self.scalars[-1]} % 5).astype('{dtype}')"])
        if self.r.random() < 0.15:
            index = [self.index(shape) for _ in range(rank)]
            text = f"pl.gather({name}, ({', '.join(own + index)},){fill})"
        else:
            index = [self.offset() for _ in range(rank)]
            text = f"pl.load({name}, ({', '.join(own + index)},), {shape}{fill}{self.mask(shape)})"
        return self.bind(text, shape, dtype, name in "abc")

    def index(self, shape):
        ramp = f"pl.arange({math.prod(shape)}).reshape({shape})"
        return self.r.choice([f"{ramp} % 11 - 1", f"{self.small(self.value(shape), 'int32').text} - 1"])

    def value(self, shape):
        fitting = [value for value in self.values if value.shape == shape]
        return self.r.choice(fitting[-4:]) if fitting and self.r.random() < 0.75 else self.load(shape)

    def cast(self, value, dtype):
        if value.dtype == dtype:
            return value
        text = value.text if value.small or "float" not in value.dtype else f"np.fmin(abs({value.text}), 99)"
        return Value(f"{text}.astype('{dtype}')", value.shape, dtype, value.small)

    def small(self, value, dtype):
        if value.small:
            return self.cast(value, dtype)
        return Value(f"({self.cast(value, 'int32').text} & 7).astype('{dtype}')", value.shape, dtype, True)

    def compute(self, shape):
        r = self.r
        match r.choice(["map"] * 3 + ["reduce", "view", "load", "select"] + ["dot"] * 3 * (len(shape) == 2)):
            case "map":
                x = self.value(shape)
                y = self.cast(self.value(shape[r.randint(0, 1) :]), x.dtype)
                form = r.choice(
                    ["{} + {}", "{} * {}", "{} - {}", "np.maximum({}, {})", "np.where({0} > 2, {1}, {0})"]
                )
                text = form.format(x.text, r.choice([y.text, y.text, y.text, f"({self.scalars[-1]} % 5)"]))
                return self.bind(f"({text}).astype('{x.dtype}')", shape, x.dtype)
            case "select":
                x = self.value(shape)
                return self.bind(f"np.where({self.bounded(shape)}, {x.text}, 1)", shape, x.dtype, x.small)
            case "reduce" if len(shape) < 2:
                axis = r.randint(0, len(shape))
                x = self.value((*shape[:axis], r.choice(self.extents), *shape[axis:]))
                name = r.choice(["sum", "max", "argmin"])
                x = self.small(x, x.dtype) if name == "sum" else x
                return self.bind(f"{x.text}.{name}({axis}).astype('{x.dtype}')", shape, x.dtype)
            case "view" if shape:
                n, k = shape[0], r.randint(0, shape[0])
                source, form = r.choice(
                    [
                        (shape[::-1], "{}.T"),
                        (shape[::-1], f"{{}}.reshape({shape})"),
                        (shape, "{}[::-1]"),
                        ((3, *shape[1:]), f"np.broadcast_to({{}}[({self.offset()}) % 6 - 3], {shape})"),
                        ((n + 2, *shape[1:]), f"{{}}[(at := ({self.offset()}) % 3) : at + {n}]"),
                        (shape, f"np.concatenate([{{0}}[{k}:], {{0}}[:{k}]])"),
                        (shape[1:], f"np.broadcast_to({{}}, {shape})"),
                        ((2 * n + 1, *shape[1:]), "{}[1::2]"),
                    ]
                )
                x = self.value(source)
                return self.bind(form.format(x.text), shape, x.dtype, x.small)
            case "dot":
                k, dtype = r.choice(self.extents), r.choice([self.dtypes["a"], "float32"])
                wide = "float32" if dtype == "float16" else dtype
                x, y = (self.small(self.value(each), dtype).text for each in ((shape[0], k), (k, shape[1])))
                acc = r.choice(["", f", {self.small(self.value(shape), wide).text}"])
                return self.bind(f"pl.dot({x}, {y}{acc})", shape, wide)
        return self.load(shape)

    def store(self, value, buffers, add=False):
        name, dtype, own, rank = self.place(value.shape, buffers)
        text = (self.small if name == "z" else self.cast)(value, dtype).text
        if self.r.random() < 0.2:
            index = [self.index(value.shape) for _ in range(rank)]
            self.line(f"pl.scatter({name}, ({', '.join(own + index)},), {text}, add={add})")
        else:
            index, mask = [self.offset() for _ in range(rank)], self.mask(value.shape)
            self.line(
                f"pl.{'atomic_add' if add else 'store'}({name}, ({', '.join(own + index)},), {text}{mask})"
            )

    def body(self, head, params, results, scalar=None, last=""):
        """A function whose results are like `results`."""
        self.line(head)
        saved = list(self.values), list(self.scalars), list(self.scratch)
        self.depth += 1
        self.values += params
        self.scalars += [scalar] * bool(scalar)
        self.block(self.r.randint(0 if results else 1, 3))
        found = [self.cast(self.r.choice([self.value, self.compute])(x.shape), x.dtype).text for x in results]
        self.line(f"return [{', '.join(found + [last] * bool(last))}]")
        self.depth -= 1
        self.values, self.scalars, self.scratch = saved

    def product(self, name, i):
        """The loop of a GEMM, for which the compiler has shortcuts."""
        m, n, k = (self.r.choice(self.extents) for _ in range(3))
        dtype, stages = "float64" if self.dtypes["a"] == "float64" else "float32", self.r.randint(1, 3)
        first, rows, columns = self.small(self.value((m, n)), dtype).text, self.offset(), self.offset()
        self.line(f"@pl.for_loop(0, a.shape[1], {k}, init_args=[{first}], stages={stages})")
        self.line(f"def {name}({i}, acc):")
        x = self.cast(Value(f"pl.load(a, ({rows}, {i}), {m, k})", (), self.dtypes["a"], True), dtype)
        text = self.r.choice(
            [f"pl.load(b, ({i}, {columns}), {k, n})", f"pl.load(b, ({columns}, {i}), {n, k}).T"]
        )
        y = self.cast(Value(text, (), self.dtypes["b"], True), dtype)
        self.line(f"    return pl.dot({x.text}, {y.text}, acc)")
        self.values.append(Value(f"{name}[0]", (m, n), dtype))

    def control(self):
        r, name = self.r, self.name("f")
        inits = [self.value(self.shape()) for _ in range(r.randint(0, 3))]
        params = [Value(self.name(), x.shape, x.dtype) for x in inits]
        names, first, i = [x.text for x in params], [x.text for x in inits], self.name("i")
        match r.choice(["for", "for", "for", "while", "cond", "cond"]):
            case "for" if r.random() < 0.25:
                return self.product(name, i)
            case "for":
                few = f"({self.offset()}) % 5"
                step = r.choice([self.extents[0], 8, 16])
                bounds = r.choice(
                    [
                        str(r.randint(0, 4)),
                        few,
                        f"0, a.shape[1], {max(step, 8)}",
                        f"{few}, -1, -2",
                        f"1, 6, {few} + 2",
                    ]
                )
                stages = r.choice([1, 1, 2, 3])
                self.line(f"@pl.for_loop({bounds}, init_args=[{', '.join(first)}], stages={stages})")
                self.body(f"def {name}({', '.join([i, *names])}):", params, inits, i)
            case "while":
                self.body(f"def {name}({', '.join([*names, i])}):", params, inits, i, f"{i} + 1")
                test = f"lambda *values: values[-1] < ({self.offset()}) % 4"
                self.line(f"{name} = pl.while_loop({test}, {name}, [{', '.join([*first, '0'])}])")
            case "cond":
                test = r.choice(
                    [f"({self.offset()}) % 2", f"{self.value(()).text} > 3", f"{self.scalars[-1]} < 2"]
                )
                self.body(f"def {name}():", [], inits)
                self.body(f"def {name}_not():", [], inits)
                self.line(f"{name} = pl.cond({test}, {name}, {name}_not)")
        self.values += [Value(f"{name}[{k}]", x.shape, x.dtype) for k, x in enumerate(inits)]

    def block(self, count):
        for _ in range(count):
            match self.r.choice(
                ["compute"] * 4 + ["store"] * 2 + ["add", "alloc"] + ["control"] * (4 - self.depth)
            ):
                case "compute":
                    self.compute(self.shape())
                case "store":
                    self.store(self.value(self.shape()), "y")
                case "add":
                    self.store(self.value(self.shape()), "z", add=True)
                case "alloc":
                    first, name = (
                        self.value((self.r.choice(self.extents), self.r.choice(self.extents))),
                        self.name("t"),
                    )
                    self.line(f"{name} = pl.alloc({first.shape}, '{first.dtype}')")
                    self.line(f"pl.store({name}, (0, 0), {first.text})")
                    self.scratch.append((name, first.dtype, 2))
                case "control":
                    self.control()
