"""Pieces of PTX that many cases use. They keep to the registers from `%r150` and `%d20` on."""


def vector(letter, first, count):
    return "{" + ", ".join(f"%{letter}{first + n}" for n in range(count)) + "}"


def load_row(name, first, count, bits=32):
    """From this thread's row of a buffer to consecutive registers."""
    letter = "d" if bits == 64 else "r"
    return "\n".join(
        f"ld.global.b{bits} %{letter}{first + n}, [%my_{name}+{n * bits // 8}];"
        for n in range(count)
    )


def store_row(name, first, count, bits=32):
    letter = "d" if bits == 64 else "r"
    return "\n".join(
        f"st.global.b{bits} [%my_{name}+{n * bits // 8}], %{letter}{first + n};"
        for n in range(count)
    )


def _for_each_word(name, size, moves):
    return f"""{{
        mul.lo.u32 %r150, %thread, 4;
        mov.u32 %r151, %ntid.x;
        next: setp.ge.u32 %p7, %r150, {size};
        @%p7 bra done;
        mad.wide.u32 %d20, %r150, 1, %{name};
        add.u32 %r152, %tile, %r150;
        {moves}
        mad.lo.u32 %r150, %r151, 4, %r150;
        bra next;
        done:
    }}"""


def fill_tile(name, size):
    moves = "ld.global.b32 %r153, [%d20]; st.shared.b32 [%r152], %r153;"
    return _for_each_word(name, size, moves)


def copy_out_tile(name, size):
    moves = "ld.shared.b32 %r153, [%r152]; st.global.b32 [%d20], %r153;"
    return _for_each_word(name, size, moves)


def wait_for_phase(barrier, parity):
    return f"""{{
        again: mbarrier.try_wait.parity.shared::cta.b64 %p7, [{barrier}], {parity};
        @!%p7 bra again;
    }}"""


def when(test, body):
    """Such as `when("eq %warp, 0", ...)`."""
    comparison, operands = test.split(maxsplit=1)
    return f"""{{
        setp.{comparison}.u32 %p7, {operands};
        @!%p7 bra skip;
        {body}
        skip:
    }}"""


def repeat(counter, times, body):
    return f"""{{
        mov.u32 {counter}, 0;
        again:
        {body}
        add.u32 {counter}, {counter}, 1;
        setp.lt.u32 %p7, {counter}, {times};
        @%p7 bra again;
    }}"""


def spin_until(test, load):
    """The load leaves its value in `%r154`."""
    comparison, value = test.split()
    return f"{{ again: {load} setp.{comparison}.u32 %p7, %r154, {value}; @!%p7 bra again; }}"
