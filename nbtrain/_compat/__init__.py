"""What nbtrain knows of other libraries' models, a file for each. None of those libraries is imported."""
