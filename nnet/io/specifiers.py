"""Table specifiers, such as `ark,s,cs:feats.ark` and `ark,scp,t:out.ark,out.scp`."""

from dataclasses import dataclass

from nnet.errors import NnetError

# Option -> (field, value). A reader learns text or binary from the data, so it accepts t and b to no effect.
_READ_OPTIONS = {
    "s": ("is_sorted", True),
    "ns": ("is_sorted", False),
    "cs": ("called_sorted", True),
    "ncs": ("called_sorted", False),
    "o": ("once", True),
    "no": ("once", False),
    "p": ("permissive", True),
    "np": ("permissive", False),
    "bg": ("background", True),
    "t": None,
    "b": None,
}
_WRITE_OPTIONS: dict[str, tuple[str, bool] | None] = {
    "t": ("binary", False),
    "b": ("binary", True),
    "f": ("flush", True),
    "nf": ("flush", False),
    "p": ("permissive", True),
    "np": ("permissive", False),
}


@dataclass(frozen=True)
class ReadSpecifier:
    rxfilename: str
    is_script: bool
    is_sorted: bool = False
    called_sorted: bool = False
    once: bool = False
    permissive: bool = False
    background: bool = False


@dataclass(frozen=True)
class WriteSpecifier:
    """With no `archive`, `script` is an input: it says which file each key goes to."""

    archive: str | None
    script: str | None
    binary: bool = True
    flush: bool = False
    permissive: bool = False


def parse_rspecifier(rspecifier: str) -> ReadSpecifier:
    kinds, options, filename = _split(rspecifier, _READ_OPTIONS)
    if len(kinds) != 1:
        raise NnetError(f"'{rspecifier}': a table is read from either ark or scp")
    return ReadSpecifier(filename, kinds == ["scp"], **options)


def parse_wspecifier(wspecifier: str) -> WriteSpecifier:
    kinds, options, filename = _split(wspecifier, _WRITE_OPTIONS)
    if kinds == ["ark"]:
        return WriteSpecifier(filename, None, **options)
    if kinds == ["scp"]:
        return WriteSpecifier(None, filename, **options)
    archive, comma, script = filename.partition(",")
    if kinds != ["ark", "scp"] or not comma:
        raise NnetError(f"'{wspecifier}': an archive with a script is written as ark,scp:ARCHIVE,SCRIPT")
    return WriteSpecifier(archive, script, **options)


def _split(specifier: str, known: dict[str, tuple[str, bool] | None]) -> tuple[list[str], dict[str, bool], str]:
    prefix, colon, filename = specifier.partition(":")
    words = prefix.replace(",", " ").split()
    kinds = [word for word in words if word in ("ark", "scp")]
    if not colon or not kinds:
        raise NnetError(f"'{specifier}' is not a table specifier: it should start with ark: or scp:")
    for word in words:
        if word not in kinds and word not in known:
            raise NnetError(f"'{specifier}': the option '{word}' is not one of {', '.join(known)}")
    return kinds, dict(setting for word in words if (setting := known.get(word))), filename
