"""Running a network over utterances."""
