"""One `ModelImporter` for each kind of model that can be added."""
