"""nnet-xconfig."""

from nnet.cli.program import argument, option, program


@program(
    "nnet-xconfig net.xconfig - | nnet-init - 0.raw",
    "nnet-xconfig --existing-model=final.mdl head.xconfig - | nnet-init final.mdl - 0.raw",
)
@option(
    "variant",
    "final",
    "The whole network; only the input of its fixed-affine-layer; or the whole with that layer's matrix random.",
    choices=("final", "init", "ref"),
)
@option("existing-model", "", "A raw model or .mdl whose nodes the layers may read.")
@argument("xconfig-in")
@argument("config-out")
def command(variant: str, existing_model: str, xconfig_in: str, config_out: str) -> None:
    """Expand an xconfig file, which has one line for each layer, into a config file for nnet-init.

    An idct-layer also writes its matrix to its affine-transform-file.
    """
    from nnet.model.files import read_model
    from nnet.model.xconfig.expansion import read_xconfig, write_config

    existing = read_model(existing_model).network if existing_model else None
    write_config(read_xconfig(xconfig_in, variant, existing), config_out)
