"""Each mutator takes a random generator, a model and its inputs, and spoils one thing in place."""

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

INTEGERS = [0, 0, 1, 1, -1, -1, 2, -2, 3, 4, 5, 7, 8, 17, 33, 65, -9, 1000, -1000]
INTEGERS += [2**31 - 1, 2**31, -(2**31), 2**32, 2**40, 2**62, 2**63 - 1, -(2**63)]
REALS = [0.0, -1.0, 0.5, 2.0, 1e-30, 1e9, 3e38, -3e38, float("inf"), float("-inf"), float("nan")]
WORDS = [b"", b"\xff\0", b"SAME_UPPER", b"VALID", b"linear", b"reflect", b"bidirectional", b"LEAF"]
SIZES = [0, 1, 1, 2, 3, 5, 8, 17, 70]
DTYPES = ["f2", "f4", "f8", "i1", "u1", "i4", "i8", "u8", "?"]


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes_of(attribute.g)


def any_node(random, model):
    return random.choice(list(nodes_of(model.graph)))


def spoil_list(random, items, choices):
    action = random.randrange(5) if items else 0
    if action == 0:
        items.append(random.choice(choices))
    elif action == 1:
        del items[random.randrange(len(items))]
    elif action == 2:
        items[:] = [random.choice(choices)] * len(items)
    else:
        items[random.randrange(len(items))] = random.choice(choices)


def spoil_array(random, array):
    """Another shape, or (more often for integers, which index and size things) other contents."""
    array = np.array(array)
    if (
        array.size
        and array.dtype.kind in "iuf"
        and random.random() < (0.3, 0.7)[array.dtype.kind != "f"]
    ):
        with np.errstate(all="ignore"):
            value = np.array(random.choice(REALS if array.dtype.kind == "f" else INTEGERS))
            place = random.choice([slice(None), random.randrange(array.size)])
            array.reshape(-1)[place] = value.astype(array.dtype)
        return array
    shape = list(array.shape)
    if shape and random.random() < 0.3:
        axis = random.randrange(len(shape))
        shape[axis] = max(0, shape[axis] + random.choice([-1, 1]))
    else:
        spoil_list(random, shape, SIZES)
    if array.size and np.prod(shape, dtype=float) > 1e6:
        return array
    if 0 in shape and random.random() < 0.3:
        shape.append(2**31 + 1)  # costs nothing, unless something loops over it
    source = array if array.size else np.zeros(1, array.dtype)
    return np.empty(shape, array.dtype) if 0 in shape else np.resize(source, shape)


def attribute_value(random, model, feeds):
    attribute = random.choice([a for node in nodes_of(model.graph) for a in node.attribute])
    match attribute.type:
        case AttributeProto.INT:
            attribute.i = random.choice(INTEGERS)
        case AttributeProto.FLOAT:
            attribute.f = random.choice(REALS)
        case AttributeProto.STRING:
            attribute.s = random.choice(WORDS)
        case AttributeProto.INTS:
            spoil_list(random, attribute.ints, INTEGERS)
        case AttributeProto.FLOATS:
            spoil_list(random, attribute.floats, REALS)
        case AttributeProto.STRINGS:
            spoil_list(random, attribute.strings, WORDS)
        case AttributeProto.TENSOR:
            array = spoil_array(random, numpy_helper.to_array(attribute.t))
            attribute.t.CopyFrom(numpy_helper.from_array(array))
        case AttributeProto.GRAPH:
            ports = random.choice([attribute.g.input, attribute.g.output])
            del ports[random.randrange(len(ports))]


def attribute_set(random, model, feeds):
    """Drops an attribute, or sets one that the operator has to a value of any kind."""
    node = any_node(random, model)
    names = [attribute.name for attribute in node.attribute]
    if onnx.defs.has(node.op_type, node.domain):
        names += sorted(onnx.defs.get_schema(node.op_type, node.domain).attributes)
    name = random.choice(names)
    kept = [attribute for attribute in node.attribute if attribute.name != name]
    if random.random() < 0.8:
        some = [random.choice(INTEGERS) for _ in range(random.choice([1, 2, 2, 4]))]
        value = random.choice(
            [some[0], some[0], some, some, random.choice(REALS), random.choice(WORDS)]
        )
        kept.append(helper.make_attribute(name, value))
    del node.attribute[:]
    node.attribute.extend(kept)


def wiring(random, model, feeds):
    node = any_node(random, model)
    names = ["", *(name for each in nodes_of(model.graph) for name in (*each.input, *each.output))]
    if random.random() < 0.8:
        spoil_list(random, node.input, names)
    else:
        spoil_list(random, node.output, ["", "unused"])


def operator(random, model, feeds):
    if random.random() < 0.5:
        random.choice(model.opset_import).version = random.randrange(32)
    else:
        schema = random.choice(sorted(onnx.defs.get_all_schemas(), key=lambda each: each.name))
        any_node(random, model).op_type = schema.name


def weight(random, model, feeds):
    tensor = random.choice(model.graph.initializer)
    if random.random() < 0.1:
        spoil_list(random, tensor.dims, INTEGERS)
    else:
        array = spoil_array(random, numpy_helper.to_array(tensor))
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def any_input(random, model, feeds):
    tensors = [item for item in model.graph.input if isinstance(feeds.get(item.name), np.ndarray)]
    return random.choice(tensors)


def input_value(random, model, feeds):
    """Declared so that the input passes the session's check, and meets inference or the kernel."""
    declared = any_input(random, model, feeds)
    array = feeds[declared.name] = spoil_array(random, feeds[declared.name])
    shape = random.choice([None, array.shape, [None] * array.ndim])
    declared.type.CopyFrom(
        helper.make_tensor_type_proto(declared.type.tensor_type.elem_type, shape)
    )


def input_type(random, model, feeds):
    declared = any_input(random, model, feeds)
    with np.errstate(all="ignore"):
        array = feeds[declared.name] = feeds[declared.name].astype(random.choice(DTYPES))
    declared.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(array.dtype)


def constant_input(random, model, feeds):
    """Constants take other paths: folding, packing and fusion."""
    declared = any_input(random, model, feeds)
    model.graph.initializer.append(numpy_helper.from_array(feeds.pop(declared.name), declared.name))
    model.graph.input.remove(declared)


MUTATORS = [attribute_set, wiring, operator, input_type]
MUTATORS += [attribute_value, weight, constant_input] * 3 + [input_value] * 6


def spoil_model(random, model, feeds):
    done = []
    wanted = random.choice([1, 1, 2, 2, 3])
    for mutator in random.choices(MUTATORS, k=50):
        try:
            mutator(random, model, feeds)
        except (IndexError, ValueError, TypeError, MemoryError, NotImplementedError):
            continue  # the model has nothing of that kind, or an earlier mutation is in the way
        done.append(mutator.__name__)
        if len(done) == wanted:
            break
    return done


def spoil_bytes(random, data, region=None):
    data = bytearray(data)
    region = region or range(len(data))
    if random.random() < 0.15:
        return bytes(data[: random.choice(region)])
    for _ in range(random.choice([1, 1, 2, 4])):
        at = random.choice(region)
        data[at] = random.choice([0, 1, 0x7F, 0xFF, data[at] ^ 1 << random.randrange(8)])
    return bytes(data)
