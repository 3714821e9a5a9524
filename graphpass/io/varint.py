"""Numbers of seven bits a byte, as protocol buffers and checkpoints write them."""


def varint(number: int) -> bytes:
    """The bytes of a number that is not negative."""
    digits = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([*(digit | 0x80 for digit in digits[:-1]), digits[-1]])


def read_varints(content: bytes, at: int, count: int) -> tuple[list[int], int]:
    """`count` numbers, and the position after them. Raises `IndexError` past the end."""
    numbers = []
    for _ in range(count):
        number = 0
        for shift in range(0, 70, 7):
            byte, at = content[at], at + 1
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        numbers.append(number)
    return numbers, at
