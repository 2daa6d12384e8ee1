"""Why a program cannot be exported."""


class ExportError(ValueError):
    """The program does something that an exported model cannot."""
