"""Changes to a tree that keep it a tree, and so get past MessagePack to the code behind it."""

from zlib import crc32

from perdure._storage.codec import trees

VAST = [trees.VALUE, "range", 0, 10**9, 1]
TAGS = [tag for tag in vars(trees).values() if type(tag) is type(trees.VALUE)]
JUNK = [None, True, -1, 0, 10**9, 2**64 - 1, 1e308, "", "1e999999999", b"x", [], {}, VAST, *TAGS]


def checksummed(payload, packing=0):
    return bytes([packing]) + crc32(payload, packing).to_bytes(4) + payload


def parts(tree):
    found = [tree]
    for part in found:
        if type(part) in (list, dict):
            found += part.values() if type(part) is dict else part
    return found


def mutated(rng, tree, leaf):
    """`tree` with one part changed, in place. `leaf` changes a part that has none of its own."""
    every = parts(tree)
    holders = [part for part in every if type(part) in (list, dict) and part]
    if not holders:
        return rng.choice(JUNK)
    holder = rng.choice(holders)
    at = rng.choice(list(holder) if type(holder) is dict else range(len(holder)))
    other = trees.unpack(trees.pack(rng.choice(every)))
    match rng.randrange(8):
        case 0:
            del holder[at]
        case 1:
            holder[at] = trees.unpack(trees.pack(rng.choice(JUNK)))
        case 2:
            holder[at] = other
        case 3 if type(holder) is list:
            holder.insert(at, other)
        case 3:
            holder[leaf(at)] = other
        case 4:
            for _ in range(rng.choice([1, 1, 1, 150, 400])):
                holder[at] = [holder[at]]
        case _:
            holder[at] = leaf(holder[at])
    return tree
