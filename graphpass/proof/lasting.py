from graphpass.proof.functions import Functions as Lasting

__all__ = ["Lasting"]
