from torch import nn

import neurobench_temporal as ntb


def width_maps(blueprint: ntb.Blueprint) -> nn.ModuleList:
    """What comes before each residual block: an affine map from raw input or another width."""
    sources = (blueprint.in_features, *blueprint.hidden)
    return nn.ModuleList(
        nn.Identity()
        if sources[depth] == width and (depth or blueprint.embedded)
        else ntb.make_synapses(sources[depth], width)
        for depth, width in enumerate(blueprint.hidden)
    )
