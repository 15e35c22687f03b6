"""Rounding of sizes, so that similar work shares one program or one allocation."""


def power_of_two(least: int) -> int:
    """The smallest that is at least `least`."""
    return 1 << (max(least, 1) - 1).bit_length()
