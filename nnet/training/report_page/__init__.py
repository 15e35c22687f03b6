"""The page that nnet-report makes of a run of nnet-fit."""
