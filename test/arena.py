"""Watches the memory that a program for the CPU takes from its arena."""

from tilewright_runtime.backends.native.abi import Step


def blocks_used(program, call):
    """Runs `call`, and returns the addresses of the blocks that the program acquired meanwhile."""
    engine = program._runner
    engine.start_trace()
    call()
    return {address for kind, address, *_ in engine.end_trace() if kind >= Step.TRANSIENT}


def assert_memory_is_flat(program, *arguments):
    """Checks that later calls take no block that the first calls did not."""

    def call_thrice():
        for _ in range(3):
            program(*(each.clone() for each in arguments))

    call_thrice()
    settled = blocks_used(program, call_thrice)
    assert blocks_used(program, call_thrice) <= settled
