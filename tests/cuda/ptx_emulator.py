"""Running PTX kernels on host memory: the instructions that they use, a warpgroup's lanes at a time.

Asynchronous work that reads shared memory is put off until something waits for it, so a buffer that is reused
too soon gives a wrong answer. Warpgroups take turns at every wait, and a deadlock raises.
"""

import ctypes
import functools
import itertools
import operator
import re
from collections import Counter, namedtuple

import ml_dtypes
import numpy as np

from gemmsmith.core.images import window_corners
from gemmsmith.cuda.compiler import variant_of
from gemmsmith.cuda.launch import Descriptor, Integer, Pointer, Real, leaves
from gemmsmith.cuda.ptx.source import generate

Block = namedtuple("Block", "threads shared_bytes cluster")
LANES = np.arange(128)
RANK_SHIFT, BASE = 24, 1024  # an address in shared memory has its block's rank in its high bits
TYPES = {
    **{
        f"{kind}{bits}": np.dtype(f"{code}{bits // 8}")
        for kind, code in ("bu", "uu", "si")
        for bits in (8, 16, 32, 64)
    },
    "f16": np.dtype("f2"),
    "f32": np.dtype("f4"),
    "tf32": np.dtype("f4"),
    "pred": np.dtype("u1"),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
}
ELEMENTWISE = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor", "abs")},
    "and": operator.and_,
    "min": np.minimum,
    "max": np.maximum,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "ex2": np.exp2,
    "lg2": np.log2,
    "mov": lambda x: x,
    "cvta": lambda x: x,
    "div": lambda x, y: x / y if x.dtype.kind == "f" else x // y,
    "fma": lambda x, y, z: (x.astype(float) * y + z).astype(x.dtype),
}
IGNORED = (
    "griddepcontrol",
    "prefetch",
    "setmaxnreg",
    "fence",
    "wgmma.fence",
    "bar.warp",
    "cp.async.bulk.prefetch",
)


@functools.lru_cache(64)
def parse(kernel, arguments):
    source = generate(kernel, arguments, "sm_90a")
    program, labels = [], {}
    for line in source.text.split("\n{\n")[1].splitlines():
        if line.endswith(":"):
            labels[line[:-1]] = len(program)
        elif found := re.fullmatch(r"(?:@(\S+) )?([a-z]\S*) ?(.*);", line):
            guard, name, operands = found.groups()
            if not name.startswith(IGNORED):
                program.append((guard, name.split("."), re.findall(r"\[[^]]*\]|\{[^}]*\}|[^,\s]+", operands)))
    cluster = re.search(r"reqnctapercluster (\d+)|$", source.text)[1] or 1
    return Block(source.threads, source.shared_bytes, int(cluster)), program, labels


def emulate(launch, addresses):
    block, program, labels = parse(launch.kernel, variant_of(launch, 90).arguments)
    parameters = []
    for _, leaf in leaves(launch.arguments):
        match leaf:
            case Pointer(buffer, offset, _, aligned):
                assert not aligned or (addresses[buffer] + offset) % 16 == 0
                parameters.append(addresses[buffer] + offset)
            case Descriptor():
                parameters += [
                    TensorMap(leaf, addresses[leaf.buffer] + leaf.offset),
                    *leaf.shape,
                    *leaf.strides,
                ]
            case Integer(value) | Real(value):
                parameters.append(value)
    assert block.shared_bytes <= 232448 and launch.programs % block.cluster == 0
    for first in range(0, launch.programs, block.cluster):
        cluster = Cluster(block, parameters)
        running = [
            Warpgroup(cluster, first + rank, launch.programs, start).run(program, labels)
            for rank in range(block.cluster)
            for start in range(0, block.threads, 128)
        ]
        while running:
            before = cluster.events
            with np.errstate(all="ignore"):
                running = [group for group in running if next(group, True) is None]
            assert cluster.events > before, "deadlock"


def host(address, dtype, count):
    return np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(int(address)), dtype)


def swizzle(offsets, line_bytes):
    return offsets ^ (offsets >> 7 & (line_bytes // 16 - 1)) << 4


class TensorMap:
    def __init__(self, descriptor, address):
        self.descriptor, self.dtype = descriptor, TYPES[f"b{descriptor.dtype.bits}"]
        self.line_bytes = descriptor.box[-1] * self.dtype.itemsize
        assert address % 16 == 0 and self.line_bytes in (16, 32, 64, 128) and max(descriptor.box) <= 256
        assert all(stride * self.dtype.itemsize % 16 == 0 for stride in descriptor.strides[:-1])
        self.elements = host(
            address, self.dtype, 1 + np.dot(np.subtract(descriptor.shape, 1), descriptor.strides)
        )

    def box(self, coordinates, tap=None):
        """Each element's index, and whether it is in the tensor."""
        shape, box, window = self.descriptor.shape, self.descriptor.box, self.descriptor.window
        box = (*box[:-2], self.descriptor.lines or box[-2], box[-1])
        places = [
            axis.ravel() + start for axis, start in zip(np.indices(box), coordinates[::-1], strict=True)
        ]
        if window:  # pixels follow the corners' rectangle, and then the next image
            first, last = window_corners(window, shape)
            ys, xs = (range(first[i], shape[i + 1] + last[i], window.stride[i]) for i in (0, 1))
            _, x, y, image = coordinates
            pixel = (image * len(ys) + ys.index(y)) * len(xs) + xs.index(x) + places[2] - x
            line = pixel // len(xs)
            places[:3] = (
                line // len(ys),
                np.array(ys)[line % len(ys)] + tap[1],
                np.array(xs)[pixel % len(xs)] + tap[0],
            )
        inside = np.all([(place >= 0) & (place < size) for place, size in zip(places, shape, strict=True)], 0)
        return np.dot(self.descriptor.strides, places) * inside, inside


class Cluster:
    def __init__(self, block, parameters):
        self.block, self.parameters = block, parameters
        self.shared = np.full((block.cluster, BASE + block.shared_bytes), 0xFF, np.uint8)
        self.barriers = {}  # arrivals in a phase, arrivals and bytes still expected, and the phase
        self.events, self.alive, self.arrived = 0, block.cluster * block.threads, Counter()
        self.passed = Counter()

    def signal(self, address, arrivals, nbytes):
        barrier = self.barriers[int(address)]
        barrier[1:3] = barrier[1] - arrivals, barrier[2] + nbytes
        assert barrier[1] >= 0
        if barrier[1:3] == [0, 0]:
            barrier[1], barrier[3] = barrier[0], barrier[3] ^ 1

    def places(self, start, tensor_map, count):
        assert start % (8 * tensor_map.line_bytes) == 0
        offsets = start % (1 << RANK_SHIFT) + np.arange(count * tensor_map.dtype.itemsize)
        return start >> RANK_SHIFT, swizzle(offsets, tensor_map.line_bytes)


class Warpgroup:
    def __init__(self, cluster, index, programs, first_thread):
        self.cluster, self.rank = cluster, index % cluster.block.cluster
        self.active = LANES + first_thread < cluster.block.threads
        special = {"%tid.x": LANES + first_thread, "%ctaid.x": index, "%nctaid.x": programs}
        special |= {"%cluster_ctarank": self.rank, "shared": self.rank << RANK_SHIFT | BASE}
        special |= {f"parameter{number}": number for number in range(len(cluster.parameters))}
        self.registers = {name: np.full(128, value, np.uint64) for name, value in special.items()}
        self.products, self.stores = [[]], [[[]] for _ in range(4)]

    def read(self, text, kind):
        dtype = TYPES[kind]
        if text not in self.registers:
            if text[0] == "%":  # no lane has written it
                return np.zeros(128, dtype)
            self.registers[text] = np.full(
                128, int(text[2:], 16) if text[:2] == "0f" else int(text) % 2**64, "u8"
            )
        return self.registers[text].astype(f"u{dtype.itemsize}").view(dtype)

    def write(self, name, values, mask):
        bits = values if values.dtype.kind in "ib" else values.view(f"u{values.dtype.itemsize}")
        self.registers[name] = np.where(mask, bits.astype(np.uint64), self.registers.get(name, np.uint64(0)))

    def address(self, text):
        base, offset = text[1:-1].split("+")
        return self.read(base, "s64" if base[1] == "d" else "s32").astype(np.int64) + int(offset)

    def run(self, program, labels):
        counter, parked = 0, {}
        while self.active.any() or parked:
            if not self.active.any():
                counter = min(parked)
            self.active = self.active | parked.pop(counter, False)
            guard, name, operands = program[counter]
            counter += 1
            mask = (
                self.active & (self.read(guard.lstrip("!"), "pred") != (guard[0] == "!"))
                if guard
                else self.active
            )
            if name[0] == "bra" and labels[operands[0]] < counter:
                assert not mask.any() or (mask == self.active).all()
                counter = labels[operands[0]] if mask.any() else counter
                if operands[0].startswith("spin"):
                    self.cluster.events += not mask.any()
                    yield
            elif name[0] == "bra" and mask.any():
                parked[labels[operands[0]]] = parked.get(labels[operands[0]], False) | mask
                self.active = self.active & ~mask
            elif name[0] == "exit":
                self.cluster.alive -= mask.sum()
                self.cluster.events += 1
                self.active = self.active & ~mask
            elif name[0] == "bar" or name[:3] == ["barrier", "cluster", "arrive"]:
                assert not parked
                yield from self.meet(name[0], operands)
            elif name[0] not in ("bra", "barrier") and mask.any():
                getattr(self, f"do_{name[0]}", self.compute)(name, operands, mask)
        assert not any(group for groups in self.stores for group in groups), "exited with stores in flight"

    def meet(self, kind, operands):
        cluster, key = self.cluster, (self.rank, operands[0]) if operands else "cluster"
        cluster.arrived[key] += self.active.sum()
        cluster.events += 1
        before = cluster.passed[key]
        while cluster.passed[key] == before:
            threads = (
                int(operands[1]) if operands[1:] else cluster.block.threads if operands else cluster.alive
            )
            if cluster.arrived[key] == threads:
                cluster.arrived[key], cluster.passed[key] = 0, before + 1
            else:
                yield
        cluster.events += 1

    def compute(self, name, operands, mask):
        (target, *sources), kind = operands, name[-1]
        if target[0] == "{":
            for part, shift in zip(split(target), (0, 16), strict=True):
                self.write(part, (self.read(sources[0], "b32") >> shift).astype(np.uint16), mask)
        elif sources[0][0] == "{":
            half = int(kind[1:]) // 2
            low, high = (self.read(part, f"b{half}").astype(np.uint64) for part in split(sources[0]))
            self.write(target, low | high << np.uint64(half), mask)
        else:
            values = [self.read(source, kind) for source in sources]
            if name[0] in ("shl", "shr"):
                values[1] = self.read(sources[1], "u32").astype(values[0].dtype)
            self.write(target, ELEMENTWISE[name[0]](*values), mask)

    def do_mul(self, name, operands, mask):
        if name[1] != "hi":
            self.compute(name, operands, mask)
            return
        x, y = (self.read(source, "u64").astype(object) for source in operands[1:])
        self.write(operands[0], (x * y >> 64).astype(np.uint64), mask)

    def do_dp4a(self, name, operands, mask):
        x, y = (
            self.read(source, "b32").view(TYPES[f"{name[1][0]}8"]).reshape(128, 4) for source in operands[1:3]
        )
        self.write(operands[0], (x.astype("i4") * y).sum(1, "i4") + self.read(operands[3], "s32"), mask)

    def do_cvt(self, name, operands, mask):
        self.write(operands[0], self.read(operands[1], name[-1]).astype(TYPES[name[-2]]), mask)

    def do_setp(self, name, operands, mask):
        values = (self.read(source, name[-1]) for source in operands[1:])
        self.write(operands[0], getattr(operator, name[1][:2])(*values), mask)

    def do_selp(self, name, operands, mask):
        choices = (self.read(source, name[-1]) for source in operands[1:3])
        self.write(operands[0], np.where(self.read(operands[3], "pred"), *choices), mask)

    def do_shfl(self, name, operands, mask):
        self.write(operands[0], self.read(operands[1], "b32")[LANES & -32], mask)

    def do_redux(self, name, operands, mask):
        self.write(operands[0], self.read(operands[1], "s32").reshape(4, 32).max(1).repeat(32), mask)

    def do_lop3(self, name, operands, mask):
        x, y, z, table = (self.read(source, "b32") for source in operands[1:])
        assert (table == 0x6A).all()
        self.write(operands[0], x & y ^ z, mask)

    def do_elect(self, name, operands, mask):
        self.write(operands[0][2:], LANES % 32 == 0, mask)

    def do_mapa(self, name, operands, mask):
        address, rank = (self.read(source, "b32") for source in operands[1:])
        self.write(operands[0], address % (1 << RANK_SHIFT) | rank << RANK_SHIFT, mask)

    def cells(self, name, text, count, mask):
        """An array, and each active lane's indices into it."""
        dtype, addresses = TYPES[name[-1]], self.address(text)[mask]
        assert not (addresses % (count * dtype.itemsize)).any(), "misaligned"
        if name[1] == "global":
            indices = (addresses - addresses.min()) // dtype.itemsize
            memory = host(addresses.min(), dtype, int(indices.max()) + count)
        else:
            memory, pitch = self.cluster.shared.reshape(-1).view(dtype), self.cluster.shared.shape[1]
            indices = ((addresses >> RANK_SHIFT) * pitch + addresses % (1 << RANK_SHIFT)) // dtype.itemsize
        return memory, indices

    def do_ld(self, name, operands, mask):
        targets, values = split(operands[0]), np.zeros(128, TYPES[name[-1]])
        if name[1] == "param":
            values[:] = self.cluster.parameters[int(operands[1][len("[parameter") : -1])]
            self.write(targets[0], values, mask)
            return
        memory, indices = self.cells(name, operands[1], len(targets), mask)
        for index, target in enumerate(targets):
            values[mask] = memory[indices + index]
            self.write(target, values, mask)

    def do_st(self, name, operands, mask):
        sources = split(operands[1])
        memory, indices = self.cells(name, operands[0], len(sources), mask)
        for index, source in enumerate(sources):
            memory[indices + index] = self.read(source, name[-1])[mask]

    def do_mbarrier(self, name, operands, mask):
        cluster = self.cluster
        if name[1] == "init":
            for address in self.address(operands[0])[mask]:
                cluster.barriers[int(address)] = [int(operands[1]), int(operands[1]), 0, 0]
        elif name[1] == "try_wait":
            [address] = set(self.address(operands[1])[mask])
            self.write(operands[0], self.read(operands[2], "b32") != cluster.barriers[int(address)][3], mask)
        else:
            for address in self.address(operands[1])[mask]:
                cluster.signal(
                    address, 1, int(self.registers[operands[2]][0]) if name[2] == "expect_tx" else 0
                )

    def do_cp(self, name, operands, mask):
        for lane in LANES[mask & (LANES % 32 == 0)]:
            groups = self.stores[lane // 32]
            if name[3] == "commit_group":
                groups.append([])
            elif name[3] == "wait_group":
                settle(groups, int(operands[0]))
            elif name[5] == "global":
                tensor_map, coordinates = self.tensor(operands[0], lane)
                groups[-1].append(
                    functools.partial(self.store, tensor_map, coordinates, self.address(operands[1])[lane])
                )
            else:
                self.load(name, operands, lane)

    def tensor(self, text, lane):
        register, coordinates = text[1:-1].split(", ", 1)
        tensor_map = self.cluster.parameters[int(self.registers[register][lane])]
        return tensor_map, [int(self.read(each, "s32")[lane]) for each in split(coordinates)]

    def store(self, tensor_map, coordinates, start):
        indices, inside = tensor_map.box(coordinates)
        values = self.cluster.shared[self.cluster.places(start, tensor_map, len(indices))].view(
            tensor_map.dtype
        )
        tensor_map.elements[indices[inside]] = values[inside]

    def load(self, name, operands, lane):
        tensor_map, coordinates = self.tensor(operands[1], lane)
        tap = [int(self.read(each, "u16")[lane]) for each in split(operands[3])] if "im2col" in name else None
        indices, inside = tensor_map.box(coordinates, tap)
        values = (tensor_map.elements[indices] * inside).view(np.uint8)
        start, barrier = (self.address(operands[index])[lane] % (1 << RANK_SHIFT) for index in (0, 2))
        receivers = (
            self.read(operands[3], "u16")[lane] if name[-1] == "multicast::cluster" else 1 << self.rank
        )
        for rank in (rank for rank in range(8) if receivers >> rank & 1):
            self.cluster.shared[self.cluster.places(rank << RANK_SHIFT | start, tensor_map, len(indices))] = (
                values
            )
            self.cluster.signal(rank << RANK_SHIFT | barrier, 0, -len(values))

    def do_wgmma(self, name, operands, mask):
        assert mask.all()
        if name[1] == "commit_group":
            self.products.append([])
        elif name[1] == "wait_group":
            settle(self.products, int(operands[0]))
        else:
            descriptors = [int(self.registers[register][0]) for register in operands[1:3]]
            self.products[-1].append(functools.partial(self.multiply, name, operands, descriptors))

    def multiply(self, name, operands, descriptors):
        targets, total = split(operands[0]), name[-3]
        left = self.operand(descriptors[0], 64, name[-2], False)
        right = self.operand(descriptors[1], 2 * len(targets), name[-1], operands[7:] == ["1"])
        index = np.arange(len(targets))[:, None]
        rows, columns = (
            LANES // 32 * 16 + LANES % 32 // 4 + index // 2 % 2 * 8,
            index // 4 * 8 + LANES % 4 * 2 + index % 2,
        )
        sums = (left @ right.T)[rows, columns]
        if operands[3] == "1":
            sums += np.array([self.registers[target] for target in targets]).astype("u4").view(TYPES[total])
        sums = sums.astype("f4").view("u4") if total == "f32" else sums.astype("i8").astype("u4")
        self.registers.update(zip(targets, sums.astype("u8"), strict=True))

    def operand(self, descriptor, lines, kind, transposed):
        start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
        assert descriptor >> 62 == 1  # swizzled by 128 bytes
        size = TYPES[kind].itemsize
        line, k = np.indices((lines, 32 // size))
        offsets = line // 8 * stride + line % 8 * 128 + k * size
        if transposed:
            offsets = line // 64 * leading + line % 64 * size + k // 8 * stride + k % 8 * 128
        bits = self.cluster.shared[self.rank].view(f"u{size}")[swizzle(start + offsets, 128) // size]
        return (bits & 0xFFFFE000 if kind == "tf32" else bits).view(TYPES[kind]).astype(float)


def split(text):
    return text.strip("{}").split(", ")


def settle(groups, pending):
    """Do the work of all committed groups but the last `pending`."""
    done = max(len(groups) - 1 - pending, 0)
    for work in itertools.chain(*groups[:done]):
        work()
    del groups[:done]
