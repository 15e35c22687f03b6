"""A small CNN + TDNN-F network that draws no random numbers. The fixtures hold what Kaldi made of it."""

from pathlib import Path

FIXTURES = Path(__file__).parent.parent / "fixtures" / "training"

CONFIG = """
input-node name=input dim=8
component name=cnn type=TimeHeightConvolutionComponent num-filters-in=1 num-filters-out=6 height-in=8 height-out=4 \
height-subsample-out=2 time-offsets=-1,0,1 height-offsets=-1,0,1 rank-in=3 rank-out=3 max-change=0.05
component name=cnn.tanh type=TanhComponent dim=24 block-dim=6
component name=cnn.norm type=BatchNormComponent dim=24 block-dim=6
component name=linear type=TdnnComponent input-dim=24 output-dim=7 time-offsets=-1,0 use-bias=false l2-regularize=0.01
component name=affine type=TdnnComponent input-dim=7 output-dim=24 time-offsets=0,1 max-change=0.75
component name=sigmoid type=SigmoidComponent dim=24
component name=norm type=BatchNormComponent dim=24
component name=top type=NaturalGradientAffineComponent input-dim=48 output-dim=9
component name=softmax type=LogSoftmaxComponent dim=9
component name=bypass type=NoOpComponent dim=24
component-node name=cnn component=cnn input=input
component-node name=cnn.tanh component=cnn.tanh input=cnn
component-node name=cnn.norm component=cnn.norm input=cnn.tanh
component-node name=linear component=linear input=cnn.norm
component-node name=affine component=affine input=linear
component-node name=sigmoid component=sigmoid input=affine
component-node name=norm component=norm input=sigmoid
component-node name=bypass component=bypass input=Sum(Scale(0.66, cnn.norm), norm)
component-node name=top component=top input=Append(Offset(bypass, -3), bypass)
component-node name=softmax component=softmax input=top
output-node name=output input=softmax
"""
