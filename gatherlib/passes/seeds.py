"""A seed for each batch, which does not depend on who has the batch."""

from hashlib import blake2b

_MASK = (1 << 64) - 1


def pass_seed(torch_state: bytes | bytearray) -> int:
    """Return the seed of a pass that starts at that state of torch's generator."""
    return int.from_bytes(blake2b(torch_state, digest_size=8).digest(), "little")


def batch_seed(pass_seed: int, place: int) -> int:
    """Return a 63-bit seed. The bits are mixed, since torch and NumPy use only the low 32."""
    seed = (pass_seed + (place + 1) * 0x9E3779B97F4A7C15) & _MASK  # SplitMix64
    seed = (seed ^ seed >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    seed = (seed ^ seed >> 27) * 0x94D049BB133111EB & _MASK
    return (seed ^ seed >> 31) >> 1


def short_seed(pass_seed: int, place: int) -> int:
    """Return a 32-bit seed, as `numpy.random.seed` needs. No two places get the same one."""
    return (pass_seed + place * 0x9E3779B1) & 0xFFFFFFFF  # An odd factor is a bijection.
